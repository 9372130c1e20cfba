"""Self-contained HTML pages. Every value that goes in is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, StrictUndefined

from bitfold.report.text import Table


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    chart: str = ""
    table: Table = field(default_factory=list)  # its first row is the header
    marked: Sequence[Sequence[tuple[str, bool]]] = ()  # each text as (part, highlighted) pairs
    prose: bool = False  # the cells are running text
    folded: bool = False


_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 900px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.4em 0 .3em; display: inline-block }
p { color: #57606a; margin: 0 0 .6em }
ul { font-size: 1.1em; background: #f3f6fa; border-radius: 6px; padding: .8em 1em .8em 2em;
     overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14em; overflow-y: auto;
      border: 1px solid #d8dee4; border-radius: 6px; padding: .6em }
mark { background: #d7f5dd }
img { width: 100% }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0;
         border-bottom: 1px solid #d8dee4; overflow-wrap: break-word }
.prose { table-layout: fixed; font-size: .9em }
.prose td { white-space: pre-wrap; overflow-wrap: anywhere }
</style>
<h1>{{ title }}</h1>
{% if opening %}<ul>{% for sentence in opening %}<li>{{ sentence }}</li>{% endfor %}</ul>{% endif %}
{% for section in sections %}
<details{{ "" if section.folded else " open" }}>
<summary><h2>{{ section.title }}</h2></summary>
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% if section.chart %}<img alt="Chart: {{ section.title }}" src="{{ section.chart }}">{% endif %}
{% if section.table %}
<table class="{{ "prose" if section.prose else "" }}">
<tr>{% for cell in section.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in section.table[1:] %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endif %}
{% for parts in section.marked %}
<pre>{% for text, marked in parts %}
{% if marked %}<mark>{{ text }}</mark>{% else %}{{ text }}{% endif %}
{% endfor %}</pre>
{% endfor %}
</details>
{% endfor %}
</html>
"""


def page(title: str, sections: list[Section], opening: Sequence[str] = ()) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(_PAGE).render(title=title, sections=sections, opening=opening)
