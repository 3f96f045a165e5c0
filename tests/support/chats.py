"""Conversations as OpenAI's clients send them, and an encoder for any template."""

# ruff: noqa: RUF001

import json
import re

from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from outrider.engine.config.options import parse_options
from outrider.engine.text.prompts import PromptEncoder

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_MARKUP = re.compile(r"<[|｜][\w▁]+[|｜]>|｜DSML｜|</?think>|</?tool_(?:call|response)>|\[/?[A-Z_]{4,}\]")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Today's weather", "parameters": _CITY}},
    {"type": "function", "function": {"name": "get_time", "description": "The local time", "parameters": _CITY}},
]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city, name="get_weather", arguments=None):
    arguments = json.dumps({"city": city}, ensure_ascii=False) if arguments is None else arguments
    return {
        "id": f"call_{city.lower()}_0123456789",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def calls(*cities, content=None, **more):
    return says("assistant", content, tool_calls=[call(city) for city in cities], **more)


def result(city, content=None):
    return says("tool", content or f"sun over {city}", tool_call_id=call(city)["id"])


def encoder_for(folder, template, markup=None, **options):
    """Its tokens are bytes, and the markup of the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(sorted(set(_MARKUP.findall(markup or template or ""))))
    names = {"bos_token": BOS, "eos_token": EOS, "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    return PromptEncoder(parse_options({"model": str(folder), **options}))


def controls_of(encoder, messages, **settings):
    added = encoder.tokenizer.added_tokens_decoder
    token_ids = encoder.encode_prompt(encoder.chat_prompt(messages, **settings))
    return [added[each].content for each in token_ids if each in added]


def render_plainly(template, messages, **variables):
    """By Jinja alone. transformers would take a null content out."""
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return jinja.from_string(template).render(messages=messages, bos_token=BOS, add_generation_prompt=True, **variables)
