"""`pawl schema`: a JSON Schema of the config, for an editor's completion and checks."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

from pawl.config.settings import Config


def schema() -> dict[str, Any]:
    """It describes each setting's usual form. A few, such as `dtype: bf16`, also take a short one."""
    described = Config.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect, **described, "title": "pawl config"}


class _ForEditors(GenerateJsonSchema):
    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """`use` chooses the kind, and a user's own `use` can be any text, so more than one kind may fit."""
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def field_title_should_be_set(self, schema: CoreSchema | Any) -> bool:
        return False
