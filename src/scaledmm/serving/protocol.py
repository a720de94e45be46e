"""The bodies of requests. A parameter that is not named here is refused, unless it is null."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field

from scaledmm.core import documents
from scaledmm.serving import limits
from scaledmm.serving.failures import Refusal


def shallow(document: Any) -> Any:
    """Templates and pydantic walk a document by recursion."""
    level = [document]
    for _ in range(limits.DEPTH + 1):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [item for each in containers for item in each]
    if level:
        raise ValueError(f"it may have at most {limits.DEPTH} levels")
    return document


def _is_small(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"a schema may have at most {limits.SCHEMA_BYTES >> 10} KiB")
    return schema


Schema = Annotated[dict[str, Any], AfterValidator(shallow), AfterValidator(_is_small)]
TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=1 << 31)]], Field(min_length=1, fail_fast=True)]
_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_SOME = Field(min_length=1, max_length=limits.INPUTS, fail_fast=True)
Inputs = str | Annotated[list[str], _SOME] | TokenIds | Annotated[list[TokenIds], _SOME]


def listed(inputs: Inputs) -> list[Any]:
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs


class Record(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(Record):
    model: str | None = None
    user: str | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(documents.parse_json(body, "the request's body"))
        except pydantic.ValidationError as error:
            # Of a union's members, the one that got furthest is the one that was meant.
            fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part) and part != "str")[:200]
        if fault["type"] == "extra_forbidden":
            raise Refusal(f"{place} is not implemented; leave it out", param=place, code="unsupported_parameter")
        raise Refusal(f"{place}: {fault['msg']}", param=place)


class StreamOptions(Record):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Record):
    schema_: Schema = Field(default={"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool = True  # every schema is


class ResponseFormat(Record):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_to_hold(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal("response_format has a json_schema exactly if that is its type", param="response_format")
        return None if self.type == "text" else (self.json_schema or JsonSchema()).schema_


class Generating(Body):
    max_tokens: _Count | None = None
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: str | Annotated[list[str], Field(max_length=limits.STOP_STRINGS)] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # As in vLLM.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _Count | None = None
    ignore_eos: bool = False

    def options(self) -> dict[str, Any]:
        """As the runtime names them."""
        same = ("temperature", "top_k", "top_p", "min_p", "logit_bias")
        same_too = ("presence_penalty", "frequency_penalty", "repetition_penalty")
        return {
            **{name: getattr(self, name) for name in (*same, *same_too)},
            **({"top_k": 1, "top_p": None} if self.top_p == 0 else {}),
            "max_new_tokens": self.max_tokens,
            "min_new_tokens": self.min_tokens,
            "seed": None if self.seed is None else self.seed % (1 << 64),
            "eos_token_id": [] if self.ignore_eos else None,
            "stop_strings": list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)) or None,
            "json_schema": self.response_format.schema_to_hold(),
        }


class Completing(Generating):
    prompt: Inputs
    echo: bool = False
    logprobs: _TopLogprobs | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Record):
    type: Literal["text"]
    text: str


class CalledFunction(Record, extra="ignore"):  # clients send a call back with what they added to it
    name: str
    arguments: str


class ToolCall(Record, extra="ignore"):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: Any = None  # this and the next come back with an earlier answer
    parsed: Any = None


class Function(Record):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Record):
    type: Literal["function"]
    function: Function


class Chatting(Generating):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[Tool] = Field(default=[], max_length=limits.INPUTS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: tuple[Literal["text"]] = ("text",)
    # As in vLLM.
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(shallow)] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    # These change no answer.
    store: bool = False
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None


class Reading(Body):
    prompt_name: str | None = None
    truncate: bool = True


class Embedding(Reading):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Classifying(Reading):
    input: Inputs


class Passage(Record):
    text: str


class Reranking(Reading):
    """As Cohere's, Jina's and vLLM's."""

    query: str
    documents: Annotated[list[str | Passage], _SOME]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = True
