"""The bodies of requests. An option that is not named here is refused, unless it is null."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

import dtorch_models as dm
from dtorch_serve._errors import ApiError
from dtorch_serve._prompts import chat_prompt

MOST_CHOICES = 16
_SAMPLING = {
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
# The values at which options that are not served ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
}

_Item = TypeVar("_Item")
_List = Annotated[
    list[_Item], Field(fail_fast=True)
]  # or a long one of the wrong type has an error for each item


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and v not in _NEUTRAL.get(k, ())}


class _StreamOptions(_Object):
    include_usage: bool = False


class Generation(_Object):
    """What both kinds of request have. `dm.Sampling` checks the ranges."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # it names the end user, and asks for nothing
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    stop: str | _List[str] | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body, strict=True)
        except ValidationError as errors:
            error = max(errors.errors(include_input=False), key=lambda each: len(each["loc"]))
            # The path also names the members of unions, such as `list[str]`.
            param = ".".join(str(part) for part in error["loc"] if part != "str" and "[" not in str(part))[
                :200
            ]
            if error["type"] == "extra_forbidden":
                raise ApiError(400, f"{param} is not supported.", "unsupported_parameter", param) from None
            raise ApiError(400, f"{param or 'The body'}: {error['msg']}.", None, param or None) from None

    def prompts(self, engine: dm.Engine) -> list[str] | list[list[int]]:
        raise NotImplementedError

    def sampling(self, engine: dm.Engine) -> dict[str, Any]:
        """The options of `Engine.submit`."""
        usual = engine.model.generation_config.temperature
        options = {"temperature": 1.0 if usual is None else usual}
        options |= self.model_dump(include=_SAMPLING, exclude_none=True)
        return options | {"logit_bias": {int(token): bias for token, bias in self.logit_bias.items()}}


class Completion(Generation):
    prompt: str | _List[str] | _List[int] | _List[_List[int]]
    logprobs: int | None = None

    def prompts(self, engine: dm.Engine) -> list[str] | list[list[int]]:
        given: Any = self.prompt
        several = given and isinstance(given, list) and not isinstance(given[0], int)
        if several and len(given) * self.n > MOST_CHOICES:
            raise ApiError(400, f"A request has at most {MOST_CHOICES} choices.", None, "prompt")
        return given if several else [given]

    def sampling(self, engine: dm.Engine) -> dict[str, Any]:
        return {"max_tokens": 16, "logprobs": self.logprobs} | super().sampling(engine)


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _List[_TextPart]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(x.text for x in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatCompletion(Generation):
    messages: Annotated[_List[_Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self, engine: dm.Engine) -> list[list[int]]:
        return [chat_prompt(engine.tokenizer, [message.plain() for message in self.messages])]

    def sampling(self, engine: dm.Engine) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", None, "top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ.", None, "max_tokens")
        logprobs = self.top_logprobs if self.logprobs else None
        return super().sampling(engine) | {"max_tokens": next(iter(limits), None), "logprobs": logprobs}
