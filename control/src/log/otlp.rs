//! Encodes log entries as an OTLP request.

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, any_value};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;
use porthole_config::policy::Outcome;
use prost::Message;
use serde_json::{Value, json};

use super::export_cursor::StoredEntry;

/// The fields that OpenTelemetry's semantic conventions have a name for. The others get the prefix `porthole.`.
const CONVENTIONAL_NAMES: [(&str, &str); 6] = [
    ("address", "network.peer.address"),
    ("host", "server.address"),
    ("method", "http.request.method"),
    ("path", "url.path"),
    ("port", "server.port"),
    ("status", "http.response.status_code"),
];

pub(super) fn encode(entries: &[StoredEntry]) -> Vec<u8> {
    let attributes = Vec::from_iter(attribute("service.name".into(), json!("porthole-egress")));
    let resource = Some(Resource { attributes, ..Resource::default() });
    let scope_logs =
        vec![ScopeLogs { log_records: entries.iter().map(record).collect(), ..ScopeLogs::default() }];
    let resource_logs = vec![ResourceLogs { resource, scope_logs, ..ResourceLogs::default() }];
    ExportLogsServiceRequest { resource_logs }.encode_to_vec()
}

fn record(StoredEntry { id, tenant, entry }: &StoredEntry) -> LogRecord {
    let rename = |(field, value): (String, Value)| {
        let conventional = CONVENTIONAL_NAMES.iter().find(|(own, _)| *own == field);
        (conventional.map_or_else(|| format!("porthole.{field}"), |(_, name)| (*name).into()), value)
    };
    let fields = if let Value::Object(fields) = json!(entry) { fields } else { Default::default() };
    let fields =
        fields.into_iter().filter(|(field, _)| field != "time").chain([("tenant".into(), json!(tenant))]);
    // The sandbox's id keeps the entries of two installations apart.
    let uid = ("log.record.uid".into(), json!(format!("{}-{id}", entry.sandbox_id)));
    let severity = match entry.event.verdict {
        Outcome::Allowed | Outcome::Asked => SeverityNumber::Info,
        Outcome::Audited | Outcome::Denied => SeverityNumber::Warn,
    };
    LogRecord {
        time_unix_nano: entry.time.as_nanosecond().try_into().unwrap_or_default(),
        severity_number: severity.into(),
        event_name: "porthole.egress".into(),
        body: any_value(json!(format!("{} {}", entry.event.verdict, entry.event.describe()))),
        attributes: fields
            .map(rename)
            .chain([uid])
            .filter_map(|(key, value)| attribute(key, value))
            .collect(),
        ..LogRecord::default()
    }
}

fn attribute(key: String, value: Value) -> Option<KeyValue> {
    Some(KeyValue { key, value: Some(any_value(value)?), ..KeyValue::default() })
}

fn any_value(value: Value) -> Option<AnyValue> {
    let value = match value {
        Value::Null => return None,
        Value::Bool(value) => any_value::Value::BoolValue(value),
        Value::Number(number) => any_value::Value::IntValue(number.as_i64()?),
        Value::String(text) => any_value::Value::StringValue(text),
        Value::Array(items) => any_value::Value::ArrayValue(ArrayValue {
            values: items.into_iter().filter_map(any_value).collect(),
        }),
        object @ Value::Object(_) => any_value::Value::StringValue(object.to_string()),
    };
    Some(AnyValue { value: Some(value) })
}
