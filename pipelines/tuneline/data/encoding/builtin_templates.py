"""The chat templates that tuneline brings along. Both write tools and calls as JSON between tags."""

_TOOLS = """\
  {{ 'You may call these tools, each as <tool_call>{"name": ..., "arguments": ...}</tool_call>:\\n<tools>\\n' }}
  {%- for tool in tools -%}{{ tool | tojson + '\\n' }}{%- endfor -%}
  {{ '</tools>' }}"""
_CALLS = """\
    {%- if 'tool_calls' in message -%}
      {%- for call in message['tool_calls'] -%}
        {{ '\\n' if message['content'] or not loop.first }}
        {{- '<tool_call>' + {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}
        {{- '</tool_call>' }}
      {%- endfor -%}
    {%- endif -%}"""

# hh-rlhf's form, for a tokenizer that has no template. It needs no token of its own.
HUMAN_ASSISTANT = """\
{%- if tools -%}
TOOLS
  {{- '\\n\\n' if messages[0]['role'] == 'system' }}
{%- endif -%}
{%- for message in messages -%}
  {%- if message['role'] == 'user' -%}{{ '\\n\\nHuman: ' + message['content'] }}
  {%- elif message['role'] == 'assistant' -%}{{ '\\n\\nAssistant: ' + (message['content'] or '') }}
CALLS
    {{ eos_token }}
  {%- elif message['role'] == 'tool' -%}{{ '\\n\\nTool: ' + message['content'] }}
  {%- else -%}{{ message['content'] }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '\\n\\nAssistant:' }}{%- endif -%}"""
HUMAN_ASSISTANT = HUMAN_ASSISTANT.replace("TOOLS", _TOOLS).replace("CALLS", _CALLS)

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = """\
{%- set has_system = messages[0]['role'] == 'system' -%}
{%- if tools -%}
  {{ '<|im_start|>system\\n' + (messages[0]['content'] + '\\n\\n' if has_system else '') -}}
TOOLS
  {{- '<|im_end|>\\n' }}
{%- endif -%}
{%- for message in messages[1 if tools and has_system else 0:] -%}
  {{ '<|im_start|>' + message['role'] + '\\n' + (message['content'] or '') }}
CALLS
  {{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""
CHATML = CHATML.replace("TOOLS", _TOOLS).replace("CALLS", _CALLS)
