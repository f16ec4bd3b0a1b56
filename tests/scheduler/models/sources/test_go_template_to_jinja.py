"""Go templates, translated to Jinja. The expected prompts are those that Ollama 0.24 writes."""

import pytest

from scheduler.models.chat.render.jinja_template import JinjaTemplate
from scheduler.models.sources.go_template_to_jinja import UnsupportedTemplateError, to_jinja

CHAT = [("system", "s"), ("user", "u1"), ("assistant", "a1"), ("user", "u2")]
BY_TURN = (
    '{{ if .System }}<<{{ .System }}>>\n{{ else }}Be a "pirate".\n{{ end }}'
    "Q: {{ .Prompt }}\nA: {{ .Response }}<end>\n"
)
BY_MESSAGE = """{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if or (eq .Role "user") (eq .Role "system") }}<u>
{{ .Content }}</u>
{{ if $last }}<m>
{{ end }}
{{- else if eq .Role "assistant" }}<m>
{{ .Content }}{{ if not $last }}</m>
{{ end }}
{{- end }}
{{- end }}"""
WITH_VARIABLES = (
    '{{/* c */}}{{- $s := "" }}{{ range $m := .Messages }}{{ if eq $m.Role "system" }}'
    '{{ $s = $m.Content }}{{ continue }}{{ end }}{{ if eq .Role "user" "tool" }}'
    "{% é😀 {{ $s }}|{{ $.System }}|{{ end }}{{ .Content }}\\n{{ end -}}  \n>"
)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (BY_TURN, '<<s>>\nQ: u1\nA: a1<end>\nBe a "pirate".\nQ: u2\nA: '),
        ("{{ .System }} USER: {{ .Prompt }} BOT:", "s USER: u1 BOT:a1 USER: u2 BOT:"),
        ("[{{ .Prompt }}]{{ if .Response }} AI: {{ .Response }}{{ end }}", "[u1] AI: a1[u2]"),
        (
            '{{ $r := "x" }}{{ range .Messages }}{{ $r := .Role }}{{ $r }}:{{ end }}{{ $r }}>',
            "system:user:assistant:user:x>",
        ),
        ('{{ .Prompt }}{{/* "odd }} */}} {{ "A" }}:', "u1 A:a1u2 A:"),
        ("{{ with .System }}S:{{ . }}\n{{ end }}U:{{ .Prompt }}\nA:", "S:s\nU:u1\nA:a1U:u2\nA:"),
        (BY_MESSAGE, "<u>\ns</u>\n<u>\nu1</u>\n<m>\na1</m>\n<u>\nu2</u>\n<m>\n"),
        (WITH_VARIABLES, "{% é😀 s|s|u1\\na1\\n{% é😀 s|s|u2\\n>"),
    ],
)
def test_a_translated_template_renders_the_prompt_that_ollama_does(template, prompt):
    messages = [{"role": role, "content": text} for role, text in CHAT]
    assert JinjaTemplate(to_jinja(template), {}).render({"messages": messages}) == prompt


@pytest.mark.parametrize(
    "template",
    [
        "{{ if .Tools }}x{{ end }}",
        "{{ .Prompt | printf }}",
        "{{ currentDate }}",
        "{{ if .System }}",
        "{{ end }}",
        "{{ .Prompt }} {{ .System",
        "{{ .Prompt }}{{ $undeclared }}",
        "{{ }}",
        "{{ $x.__class__ }}",
        "{{ $ := 1 }}",
        "{{ if .System }}{{ else }}{{ else }}{{ end }}",
    ],
)
def test_an_unsupported_template_is_rejected(template):
    with pytest.raises(UnsupportedTemplateError):
        to_jinja(template)
