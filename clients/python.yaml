# Settings of openapi-python-client.
project_name_override: porthole-client
package_name_override: porthole_client
# The generator skips a route whose media type it does not know.
content_type_overrides:
  application/wasm: application/octet-stream
