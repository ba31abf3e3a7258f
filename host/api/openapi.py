"""Describes msgspec bodies to FastAPI, for `/openapi.json`."""

from typing import Any

import msgspec


def takes(*kinds: type[msgspec.Struct]) -> dict[str, Any]:
    """The `openapi_extra` of a route whose body has the fields of all these types."""
    schemas = [_schema(kind) for kind in kinds]
    schema = {
        "type": "object",
        "properties": {n: p for one in schemas for n, p in one["properties"].items()},
        "required": sorted({name for one in schemas for name in one["required"]}),
    }
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _schema(kind: type[msgspec.Struct]) -> Any:
    """With its references written out, since a route cannot add components."""
    [root], components = msgspec.json.schema_components([kind], ref_template="{name}")

    def expand(node: Any) -> Any:
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        own = {
            key: expand(value)
            for key, value in node.items()
            if key not in ("$ref", "discriminator")
        }
        return expand(components[node["$ref"]]) | own if "$ref" in node else own

    return expand(root)
