"""Teaches a chat template that knows no tools, and would drop them without a word, to describe and replay them.

The prelude rewrites `messages` into plain turns, and the model's own template renders those. A conversation without
tools comes out as it always did. The tools are described in the first message, so one is added before a call that
begins a history. All three engines recognise the <tool_call> form from the template.
"""

import re

# This finds the variable `tools`, but not a key of that name. Phi-4's template has only `'tools' in message`.
_READS_TOOLS = re.compile(r"""(?<![\w'".])tools\b(?!['"])""")
_PRELUDE = r"""
{%- set taught = namespace(messages=[], after_result=false, text='') -%}
{%- set opening = [{'role': 'user', 'content': ''}] if tools and messages[0].tool_calls else [] -%}
{%- for message in opening + messages -%}
  {%- if message.role == 'tool' or (taught.after_result and message.role == 'user' and message.content is string) -%}
    {%- set taught.text = message.content -%}
    {%- if message.role == 'tool' -%}
      {%- set taught.text = '<tool_response>\n' ~ taught.text ~ '\n</tool_response>' -%}
    {%- endif -%}
    {%- if taught.after_result -%}
      {%- set taught.text = taught.messages[-1].content ~ '\n' ~ taught.text -%}
      {%- set taught.messages = taught.messages[:-1] -%}
    {%- endif -%}
    {%- set taught.messages = taught.messages + [{'role': 'user', 'content': taught.text}] -%}
  {%- elif message.tool_calls -%}
    {%- set taught.text = message.content or '' -%}
    {%- for each in message.tool_calls -%}
      {%- set tool_call = each.function -%}
      {%- set taught.text = taught.text ~ ('\n' if taught.text else '') ~ '<tool_call>\n{"name": "' ~ tool_call.name
            ~ '", "arguments": ' ~ (tool_call.arguments | tojson) ~ '}\n</tool_call>' -%}
    {%- endfor -%}
    {%- set taught.messages = taught.messages + [{'role': 'assistant', 'content': taught.text}] -%}
  {%- elif tools and loop.first -%}
    {%- set taught.text = 'You can call these tools:\n' -%}
    {%- for tool in tools -%}{%- set taught.text = taught.text ~ (tool | tojson) ~ '\n' -%}{%- endfor -%}
    {%- set taught.text = taught.text ~ 'To call one, write:\n<tool_call>\n'
          ~ '{"name": "its name", "arguments": {its arguments}}\n</tool_call>\n\n' -%}
    {%- set content = taught.text ~ message.content if message.content is string
          else [{'type': 'text', 'text': taught.text}] + message.content -%}
    {%- set taught.messages = [{'role': message.role, 'content': content}] -%}
  {%- else -%}
    {%- set taught.messages = taught.messages + [message] -%}
  {%- endif -%}
  {%- set taught.after_result = message.role == 'tool' -%}
{%- endfor -%}
{%- set messages = taught.messages %}
""".strip()


def with_tools(template: str) -> str | None:
    """Returns the template with the prelude before it, or None if it is empty or handles tools itself."""
    if not template or _READS_TOOLS.search(template):
        return None
    return _PRELUDE + "{{ '' }}" + template
