"""The chat templates that tuneline brings along. Both write tools and calls as JSON between tags."""

_TOOLS = """\
{%- macro listed(tools) -%}
  {{ 'You may call these tools, each as <tool_call>{"name": ..., "arguments": ...}</tool_call>:\\n<tools>\\n' }}
  {%- for tool in tools -%}{{ tool | tojson + '\\n' }}{%- endfor -%}
  {{ '</tools>' }}
{%- endmacro -%}
{%- macro said(message) -%}
  {{ message['content'] or '' }}
  {%- for call in message['tool_calls'] or [] -%}
    {{ '\\n' if message['content'] or not loop.first }}
    {{- '<tool_call>' + {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}
    {{- '</tool_call>' }}
  {%- endfor -%}
{%- endmacro -%}
"""

# hh-rlhf's form, for a tokenizer that has no template. It needs no token of its own.
HUMAN_ASSISTANT = (
    _TOOLS
    + """\
{%- if tools -%}{{ listed(tools) + ('\\n\\n' if messages[0]['role'] == 'system' else '') }}{%- endif -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}{{ '\\n\\nHuman: ' + message['content'] }}
  {%- elif message['role'] == 'assistant' -%}{{ '\\n\\nAssistant: ' + said(message) + eos_token }}
  {%- elif message['role'] == 'tool' -%}{{ '\\n\\nTool: ' + message['content'] }}
  {%- else -%}{{ message['content'] }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\\n\\nAssistant:' }}{%- endif -%}"""
)

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    _TOOLS
    + """\
{%- if tools and messages[0]['role'] != 'system' -%}
  {{ '<|im_start|>system\\n' + listed(tools) + '<|im_end|>\\n' }}
{%- endif -%}
{%- for message in messages -%}
  {{ '<|im_start|>' + message['role'] + '\\n' + said(message) }}
  {%- if tools and loop.first and message['role'] == 'system' -%}{{ '\\n\\n' + listed(tools) }}{%- endif -%}
  {{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""
)
