"""Chat templates that behave like those of well-known models.

Each has `{% generation %}` tags around what its model generates, so transformers can give the expected loss mask.
`untagged` removes the tags, which the real templates lack.
"""

import re
from typing import NamedTuple


class Style(NamedTuple):
    template: str
    special_tokens: tuple[str, ...]
    tools: bool = True
    parallel_calls: bool = True
    text_arguments: bool = False


def untagged(template):
    return re.sub(r"\{%(-?) (?:end)?generation (-?)%\}", r"{#\1 \2#}", template)


CHATML = r"""
{%- if tools %}{{ '<|im_start|>tools\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ m.role ~ '\n' }}
    {%- if m.role == 'assistant' %}
        {%- generation %}
        {%- if m.thinking %}{{ '<think>' ~ m.thinking ~ '</think>' }}{% endif %}
        {{- m.content }}
        {%- for call in m.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- m.content ~ '<|im_end|>' }}
    {%- endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""

# Always has a system turn, moves the tools into the first user turn, trims, and takes one call at a time.
LLAMA3 = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token ~ header('system') ~ 'Today: ' ~ date_string | default('1 May') ~ '\n\n' }}
{%- if messages[0].role == 'system' %}
    {{- messages[0].content | trim }}
    {%- set messages = messages[1:] %}
{%- endif %}
{{- '<|eot_id|>' }}
{%- if tools is not none %}
    {{- header('user') ~ tools | tojson(indent=4) ~ '\n\n' ~ messages[0].content | trim ~ '<|eot_id|>' }}
    {%- set messages = messages[1:] %}
{%- endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}
        {%- set function = m.tool_calls[0].function %}
        {{- header('assistant') }}
        {%- generation %}
        {{- {'name': function.name, 'parameters': function.arguments} | tojson ~ '<|eom_id|>' }}
        {%- endgeneration %}
    {%- elif m.role == 'assistant' %}
        {{- header('assistant') }}
        {%- generation %}{{ m.content | trim ~ '<|eot_id|>' }}{% endgeneration %}
    {%- elif m.role == 'tool' %}
        {{- header('ipython') ~ m.content | tojson ~ '<|eot_id|>' }}
    {%- else %}
        {{- header(m.role) ~ m.content | trim ~ '<|eot_id|>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

# Keeps reasoning only after the last user turn, and merges consecutive tool results into one user turn.
QWEN3 = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- if tools or system is not none %}
    {{- '<|im_start|>system\n' ~ (system or '') ~ ('\n\n' ~ tools | tojson if tools else '') ~ '<|im_end|>\n' }}
{%- endif %}
{%- set state = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {{- '<|im_start|>user\n' ~ m.content ~ '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
        {{- '\n<tool_response>\n' ~ m.content ~ '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- elif m.role == 'assistant' %}
        {%- set inline = m.reasoning_content is undefined and '</think>' in m.content %}
        {%- set thought = m.content.split('</think>')[0].split('<think>')[-1] if inline else m.reasoning_content %}
        {%- set answer = m.content.split('</think>')[-1] if inline else m.content %}
        {%- set thinks = loop.index > state.question and (loop.last or thought) %}
        {{- '<|im_start|>assistant\n' }}
        {%- generation %}
        {{- '<think>\n' ~ thought ~ '\n</think>\n\n' ~ answer.lstrip('\n') if thinks else answer }}
        {%- for call in m.tool_calls %}
            {{- '\n' if answer or not loop.first }}
            {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
        {{- '\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
"""

# Has no assistant header, moves the tools and the system prompt to the last user turn, and needs nine-character ids.
MISTRAL = r"""
{%- macro checked(id) %}
    {{- id if id is defined and id | length == 9 else raise_exception('Ids have nine characters.') }}
{%- endmacro %}
{%- set question = messages | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {%- if tools and m is sameas question %}{{ '[AVAILABLE_TOOLS] ' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {%- set system = messages[0].content ~ '\n\n' if m is sameas question and messages[0].role == 'system' %}
        {{- '[INST] ' ~ system ~ m.content ~ '[/INST]' }}
    {%- elif m.role == 'tool' %}
        {{- '[TOOL_RESULTS] ' ~ {'content': m.content, 'id': checked(m.tool_call_id)} | tojson ~ '[/TOOL_RESULTS]' }}
    {%- else %}
        {%- generation %}
        {%- for call in m.tool_calls %}
            {{- ('[TOOL_CALLS] [' if loop.first else ', ') ~ dict(call.function, id=checked(call.id)) | tojson }}
            {{- ']' if loop.last }}
        {%- else %}
            {{- ' ' ~ m.content | trim }}
        {%- endfor %}
        {{- eos_token }}
        {%- endgeneration %}
    {%- endif %}
{%- endfor %}
"""

# Folds the system prompt into the first user turn, calls the assistant `model`, trims, and writes tool results
# from a loop inside the turn that called them.
GEMMA = r"""
{%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if system else messages %}
{{- bos_token }}
{%- for m in turns %}
    {%- if m.role == 'user' %}
        {{- '<start_of_turn>user\n' }}
        {{- system ~ (tools | tojson ~ '\n' if tools else '') if loop.first }}
        {{- m.content | trim ~ '<end_of_turn>\n' }}
    {%- elif m.role == 'assistant' %}
        {{- '<start_of_turn>model\n' if loop.previtem.role != 'tool' }}
        {%- generation %}
        {{- m.content | trim }}
        {%- for call in m.tool_calls %}{{ '<start_of_call>' ~ call.function | tojson ~ '<end_of_call>' }}{% endfor %}
        {{- '<end_of_turn>' if not m.tool_calls }}
        {%- endgeneration %}
        {{- '\n' if not m.tool_calls }}
        {%- for later in range(loop.index, turns | length) %}
            {%- if turns[later].role != 'tool' %}{% break %}{% endif %}
            {{- '<start_of_result>' ~ turns[later].content ~ '<end_of_result>' }}
        {%- endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<start_of_turn>model\n' }}{% endif %}
"""

# Needs arguments as text, strips reasoning, and closes the tool results in the next turn, which then has no header.
DEEPSEEK = r"""
{{- bos_token }}
{%- for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{%- for m in messages %}
    {%- set after_tool = not loop.first and loop.previtem.role == 'tool' %}
    {%- if m.role == 'user' %}
        {{- '<|User|>' + m.content }}
    {%- elif m.role == 'tool' %}
        {{- ('' if after_tool else '<|outputs|>') + '<|output|>' + m.content }}
    {%- elif m.role == 'assistant' %}
        {{- '<|outputs_end|>' if after_tool else '<|Assistant|>' }}
        {%- generation %}
        {{- m.content.split('</think>')[-1] }}
        {%- for call in m.tool_calls %}
            {{- '<|call|>' + call.function.name + '\n' + call.function.arguments + '<|call_end|>' }}
        {%- endfor %}
        {{- eos_token }}
        {%- endgeneration %}
    {%- endif %}
{%- endfor %}
{%- if messages[-1].role == 'tool' %}{{ '<|outputs_end|>' }}
{%- elif add_generation_prompt %}{{ '<|Assistant|><think>\n' }}{% endif %}
"""

STYLES = {
    "chatml": Style(CHATML, ("<|im_start|>", "<|im_end|>")),
    "llama3": Style(
        LLAMA3, ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"), parallel_calls=False
    ),
    "qwen3": Style(QWEN3, ("<|im_start|>", "<|im_end|>")),
    "mistral": Style(MISTRAL, ("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]")),
    "gemma": Style(GEMMA, ("<start_of_turn>", "<end_of_turn>", "<start_of_call>", "<end_of_call>")),
    "deepseek": Style(DEEPSEEK, ("<|User|>", "<|Assistant|>", "<|call|>", "<|outputs_end|>"), text_arguments=True),
}
