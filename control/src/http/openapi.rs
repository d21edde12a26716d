//! The API's OpenAPI description, which is derived from the routes and committed as `openapi.json`.

use porthole_api::model::Problem;
use serde_json::{Map, Value, json};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

#[derive(OpenApi)]
#[openapi(
    info(title = "Porthole", description = "Sandboxes, their previews, egress policies and secrets. A key that is not confined to a tenant can name one in the header `Porthole-Tenant`."),
    components(schemas(Problem)),
    security(("api_key" = []))
)]
struct Root;

pub(super) fn base() -> utoipa::openapi::OpenApi {
    Root::openapi()
}

/// Completes the description that the routes have been added to.
pub(super) fn finish(mut description: utoipa::openapi::OpenApi) -> Value {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    let mut description = json!(description);
    fix_for_generators(&mut description);
    description
}

/// Corrects the derived description where client generators would reject or misread it.
fn fix_for_generators(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(fix_for_generators),
        Value::Object(fields) => {
            fields.values_mut().for_each(fix_for_generators);
            for response in members(fields, "responses") {
                response.entry("description").or_insert("Done".into());
            }
            // Drop defaults such as null. In a patch, leaving a field out keeps its value, and null would clear it.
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
            let binary = json!({ "type": "string", "format": "binary" });
            for bytes in ["application/wasm", "application/octet-stream"] {
                fields.entry(bytes).and_modify(|body| body["schema"] = binary.clone());
            }
        }
        _ => {}
    }
}

fn members<'a>(
    fields: &'a mut Map<String, Value>,
    name: &str,
) -> impl Iterator<Item = &'a mut Map<String, Value>> {
    let object = fields.get_mut(name).and_then(Value::as_object_mut);
    object.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut)
}
