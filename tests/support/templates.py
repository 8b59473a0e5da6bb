"""Chat templates with the habits of today's checkpoints."""

PARTS_ONLY = (
    "{% for m in messages %}{{m.role}}:{% for p in m.content %}{{p.text}}{% endfor %};{% endfor %}"
)
SPACED_REPLY = (
    "{% for m in messages %}"
    "{{'U:'+m.content+' A:' if m.role=='user' else ' '+m.content+eos_token}}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}{{m.role}}:"
    "{% if m.role=='assistant' %}<think>{{m.reasoning_content}}</think>\n{% endif %}"
    "{{m.content}}{{eos_token}}{% endfor %}{% if add_generation_prompt %}"
    "assistant:<think>{{'</think>\n' if enable_thinking is false}}{% endif %}"
)
DROPS_THOUGHTS = (
    "{% for m in messages %}{{m.role}}:{{m.content.split('</think>')|last}};{% endfor %}"
)
NO_DEVELOPER = (
    "{# no developer role #}"
    "{% for m in messages if m.role in ['system','user'] %}{{m.content}};{% endfor %}"
)
NO_SYSTEM = "{% for m in messages if m.role in ['developer','user'] %}{{m.content}};{% endfor %}"
RERANKER = (
    "{% for m in messages if m.role in ['query','document'] %}{{m.role}}={{m.content}};{% endfor %}"
    "match?"
)
TURN_TOKENS = (
    "{% for m in messages %}<|turn|>{{m.role}}\n{{m.content}}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


QUESTION = said("user", "Name a bird")
