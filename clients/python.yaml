# Settings of openapi-python-client.
project_name_override: porthole-client
package_name_override: porthole_client
# It would skip a route with a media type that it does not know.
content_type_overrides:
  application/wasm: application/octet-stream
