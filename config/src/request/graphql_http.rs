//! Finds the GraphQL document in a request, in each form of the GraphQL over HTTP specification.

use super::gap::{Gap, Known, require};
use super::graphql::{self, ExpansionLimit, Field, OperationType};
use super::json::Json;
use super::parameters::Parameters;

const MAX_BYTES: usize = 2 << 20;
const STANDARD_KEYS: [&str; 4] = ["query", "operationName", "variables", "extensions"];
/// The keys by which servers select a stored document.
const PERSISTED_KEYS: [&str; 7] =
    ["documentId", "doc_id", "hash", "id", "operationId", "queryId", "query_id"];
const PERSISTED: &str =
    "it is a persisted query or not standard GraphQL; if it is not GraphQL, give the rule `paths`";

/// `None` if the request has nothing that a GraphQL server could execute.
pub(super) type Resolved = Known<Option<(OperationType, Vec<Field>)>>;

pub(super) fn from_query(parameters: &Parameters, limit: &mut ExpansionLimit) -> Resolved {
    require(!has_any(parameters, &PERSISTED_KEYS), PERSISTED)?;
    if !has_any(parameters, &STANDARD_KEYS) {
        return Ok(None);
    }
    let [query, operation_name, variables, extensions] = STANDARD_KEYS.map(|key| parameters.single(key));
    let [variables, extensions] = [variables?, extensions?].map(|text| text.filter(|text| !text.is_empty()));
    let [variables, extensions] = [&variables, &extensions]
        .map(|text| text.as_ref().map(|text| Json::parse(text.as_bytes())).transpose());
    resolve(query?, operation_name?, variables?, extensions?, limit)
}

pub(super) fn from_json(message: Json<'_>, limit: &mut ExpansionLimit) -> Resolved {
    require(message.items().is_none(), "its batch has another batch inside")?;
    let Some(message) = message.object() else { return Ok(None) };
    if STANDARD_KEYS.iter().chain(&PERSISTED_KEYS).all(|key| matches!(message.get(key), Ok(None))) {
        return Ok(None);
    }
    require(message.has_only(&STANDARD_KEYS), PERSISTED)?;
    let text =
        |key| message.get(key)?.map(|value| value.string().ok_or(Gap::Unreadable(PERSISTED))).transpose();
    resolve(
        text("query")?,
        text("operationName")?,
        message.get("variables")?,
        message.get("extensions")?,
        limit,
    )
}

/// For `Content-Type: application/graphql`.
pub(super) fn from_document(body: &[u8], limit: &mut ExpansionLimit) -> Resolved {
    let source = str::from_utf8(body).map_err(|_| Gap::Unreadable("its body is not UTF-8"))?;
    resolve(Some(source.into()), None, None, None, limit)
}

/// Checks a request that has a body. Servers differ in whether its URL or its body wins.
pub(super) fn check_body(
    parameters: &Parameters,
    body: &[u8],
    resolved: impl FnOnce() -> Resolved,
) -> Resolved {
    require(body.len() <= MAX_BYTES, "a GraphQL request can have at most 2 MiB")?;
    let is_in_url = has_any(parameters, &STANDARD_KEYS) || has_any(parameters, &PERSISTED_KEYS);
    require(!is_in_url, "it has GraphQL's parameters in its URL, and a body too")?;
    resolved()
}

fn has_any(parameters: &Parameters, keys: &[&str]) -> bool {
    keys.iter().any(|key| !parameters.values(key).texts.is_empty())
}

fn resolve(
    query: Option<String>,
    operation_name: Option<String>,
    variables: Option<Json<'_>>,
    extensions: Option<Json<'_>>,
    limit: &mut ExpansionLimit,
) -> Resolved {
    let [variables, extensions] = [variables, extensions].map(|value| {
        let object = value.filter(|value| !value.is_null()).map(Json::object);
        object
            .map(|object| object.ok_or(Gap::Unreadable("its variables or extensions are not a JSON object")))
            .transpose()
    });
    let mut extensions = extensions?.into_iter().flat_map(|extensions| extensions.0);
    require(
        !extensions
            .any(|(key, _)| key.to_lowercase().contains("persisted") || PERSISTED_KEYS.contains(&&*key)),
        PERSISTED,
    )?;
    let operation_name = operation_name.filter(|name| !name.is_empty());
    graphql::resolve(&query.ok_or(Gap::Unreadable(PERSISTED))?, operation_name.as_deref(), variables?, limit)
        .map(Some)
}
