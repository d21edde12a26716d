//! Mends what is derived from the routes, where generators of clients would refuse or misread it.

use serde_json::{Map, Value, json};

pub(super) fn polish(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(polish),
        Value::Object(fields) => {
            fields.values_mut().for_each(polish);
            for response in members(fields, "responses") {
                response.entry("description").or_insert("Done".into());
            }
            // A field that is left out stays as it is, which is not what null says.
            for property in members(fields, "properties") {
                property.retain(|key, value| {
                    key != "default" || value.is_boolean() || value.is_string() || value.is_number()
                });
            }
            if let Some(Value::Array(parts)) = fields.get_mut("allOf") {
                let inner =
                    |part: &Value| part["allOf"].as_array().cloned().unwrap_or_else(|| vec![part.clone()]);
                *parts = parts.iter().flat_map(inner).collect();
            }
            for bytes in ["application/wasm", "application/octet-stream"] {
                fields
                    .entry(bytes)
                    .and_modify(|body| body["schema"] = json!({ "type": "string", "format": "binary" }));
            }
        }
        _ => {}
    }
}

fn members<'a>(
    fields: &'a mut Map<String, Value>,
    name: &str,
) -> impl Iterator<Item = &'a mut Map<String, Value>> {
    fields
        .get_mut(name)
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(Map::values_mut)
        .filter_map(Value::as_object_mut)
}
