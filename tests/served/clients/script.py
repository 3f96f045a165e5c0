"""What the server of these tests says. The last character of its prompt picks the answer."""

import json

KEY = "sesame-7c1f"
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER |= {"additionalProperties": False}
THOUGHT, REMARK = "They want the weather.", "Let me look."
CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
CALLING = ["@", "<think>", "They want", " the weather.", "</think>", "Let me", " look.\n", "<tool_call>"]
CALLING += ['\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Os', 'lo"}}\n', "</tool_call>", "\n<tool", "_call>\n"]
CALLING += ['{"name": "weather", "arguments":', ' {"city": "Ro', 'me"}}\n</tool_', "call>\n\n"]
SPECIAL = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# It calls tools when the user has the last word, never ends when asked `forever`, and otherwise counts.
TEMPLATE = (
    "{{ (tools or []) | map(attribute='function.name') | join(',') }}"
    "{% for m in messages %}|{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls or [] %}({{ call.id }} {{ call.function.arguments.city }}){% endfor %}{% endfor %}"
    "{% if messages[-1].content == 'forever' %}~{% elif tools and messages[-1].role == 'user' %}@"
    "{% elif add_generation_prompt %}>{% endif %}"
)
QUESTION = [{"role": "user", "content": "Weather?"}]
FOR_EVER = [{"role": "user", "content": "forever"}]
# For replies in several steps. Under a grammar, each would otherwise cost 64 drafts in vain.
SHALLOW = {"speculation": {"max_draft_tokens": 2}}


def second_prompt(call_ids):
    """After both calls were answered with `mild`."""
    calls = "".join(f"({name} {arguments['city']})" for name, (_, arguments) in zip(call_ids, CALLS, strict=True))
    results = "".join(f"|tool::mild{name}" for name in call_ids)
    return f"weather|user::Weather?|assistant:{THOUGHT}:{REMARK}{calls}{results}>"


def num_tokens(server, prompt):
    return server.http.post("/tokenize", json={"prompt": prompt}).json()["count"]


def parsed(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]
