"""The parts of the OpenAPI description that follow from the operations, and those that all routes share."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ..kernels.problem import operations
from .errors import MEDIA_TYPE, ErrorBody

EXAMPLE_PROBLEM = "gemm:m=16,n=4096,k=4096,dtype=bf16"
_SCHEMAS = "#/components/schemas/"


def parameters_of(model: type[BaseModel], example: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A model's fields as query parameters, where null is spelt by leaving one out. Swagger UI fills `example` in."""
    schema = model.model_json_schema()
    parameters = []
    for name, field in schema["properties"].items():
        if len(kinds := [kind for kind in field.get("anyOf", ()) if kind.get("type") != "null"]) == 1:
            field = kinds[0] | {key: value for key, value in field.items() if key != "anyOf" and value is not None}
        parameter = {"name": name, "in": "query", "required": name in schema.get("required", ()), "schema": field}
        parameters.append(parameter | ({"example": example[name]} if name in example else {}))
    return parameters


def body_of(model: type[BaseModel], example: Mapping[str, Any] | None = None) -> dict[str, Any]:
    content = {"schema": model.model_json_schema()} | ({"example": example} if example else {})
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def complete(generated: dict[str, Any]) -> dict[str, Any]:
    description: dict[str, Any] = _with_problems(generated)
    components = description["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schemas = components["schemas"]
    for op, kind in operations().items():
        schemas[kind.__name__] = schema = kind.model_json_schema()
        schema["properties"] = {"op": {"const": op}, **schema["properties"]}
        schema["required"] = ["op", *schema.get("required", ())]
    kinds = [{"$ref": _SCHEMAS + kind.__name__} for kind in operations().values()]
    schemas["Problem"] = {"oneOf": [*kinds, {"type": "string", "description": "A problem's key"}]}
    ranged = {"type": "object", "required": ["op"], "description": "A problem with a size such as 1..8192"}
    schemas["ProblemOrRange"] = {"anyOf": [{"$ref": _SCHEMAS + "Problem"}, ranged]}
    for name in ("Problem", "ProblemOrRange"):  # or Swagger UI would make one up, with every size 1 and in fp64
        schemas[name]["examples"] = [EXAMPLE_PROBLEM]
    schemas["Error"] = ErrorBody.model_json_schema()
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    content = {MEDIA_TYPE: {"schema": {"$ref": _SCHEMAS + "Error"}}}
    for methods in description["paths"].values():
        for route in methods.values():
            route["responses"].pop("422", None)
            route["responses"]["4XX"] = {"description": "Refused", "content": content}
            route["responses"]["503"] = {"description": "Not now; try again", "content": content}
    return description


def _with_problems(part: Any) -> Any:
    if isinstance(part, list):
        return [_with_problems(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("x-problem"):
        return {"$ref": _SCHEMAS + "Problem"}
    if part.get("x-tunable"):
        return {"$ref": _SCHEMAS + "ProblemOrRange"}
    return {key: _with_problems(value) for key, value in part.items()}
