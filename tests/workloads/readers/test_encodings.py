"""Workloads and configs are read in the encodings that editors and spreadsheets save."""

import re

import pytest

from iq_console.config.config_file import load_config
from scheduler.errors import InferQueueError
from workloads.readers import read_workload

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
SENTENCES = [
    ("cp1252", "Écris un poème sur l’été."),
    ("cp1252", "Wie heißt die Hauptstadt von Österreich?"),
    ("cp1252", "¿Cuál es la capital de España?"),
    ("cp1252", "Déjà été créé à côté"),
    ("cp1252", "café"),
    ("cp1252", "Una pregunta corta. ¿Qué? ¡Sí! ñandú"),
    ("cp1252", "½ × ¾ ± 5°"),
    ("cp1252", "© ® ™ § ¶"),
    ("cp1251", "Привет как дела?"),
    ("shift_jis", "今日の天気はどうですか。"),
    ("gbk", "请用三句话解释什么是量子计算。"),
    ("big5", "請用三句話解釋什麼是量子計算。"),
    ("cp949", "오늘 날씨가 어때요?"),
]


def prompts(path, data, warn=lambda _: None):
    path.write_bytes(data)
    return [row.messages[-1]["content"] for row in read_workload(path, warn)]


@pytest.mark.parametrize(("code_page", "text"), SENTENCES, ids=ascii)
def test_short_and_long_files_are_read_and_a_code_page_is_named(tmp_path, code_page, text):
    files = [(1, f"prompt\r\n{text}\r\n")]
    if len(text) > 10:
        files.append((99, "prompt;output_tokens\r\n" + f"{text};12\r\n" * 99))
    for rows, file in files:
        for encoding in (code_page, *UNICODE):
            warnings = []
            found = prompts(tmp_path / "w", file.encode(encoding), warnings.append)
            assert (found, len(warnings)) == ([text] * rows, encoding == code_page), encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("text", ["Ça coûte 5 €.", "Explain naïve Bayes.", "Não sei."], ids=ascii)
def test_the_first_accent_may_be_far_in(tmp_path, encoding, text):
    file = f"{'Plain words. ' * 100}\n" * 300 + text
    assert prompts(tmp_path / "w", file.encode(encoding))[-1] == text


@pytest.mark.parametrize("text", ["café", "José", "¿Qué? ¡Sí! ñandú", "ÄÖÜ äöü ß"], ids=ascii)
def test_a_few_letters_are_read_as_unicode_and_never_misread_in_silence(tmp_path, text):
    for file in (text, f"prompt\n{text}\n"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            assert prompts(tmp_path / "w", file.encode(encoding)) == [text]
        # So few letters cannot tell Windows-1252 from Windows-1251, so the choice is named.
        warnings = []
        (found,) = prompts(tmp_path / "w", file.encode("cp1252"), warnings.append)
        (taken,) = re.findall(r"read as (\w+)", warnings[0])
        assert found == text.encode("cp1252").decode(taken)


@pytest.mark.parametrize("text", ['<meta charset="windows-1251"> é', "1+AOk- ~{<:Ky~}", "BMW"])
def test_utf_8_is_not_read_as_what_its_text_resembles(tmp_path, text):
    assert prompts(tmp_path / "w", text.encode()) == [text]


@pytest.mark.parametrize("encoding", ["cp1251", *UNICODE])
def test_a_config_is_read_likewise(tmp_path, encoding):
    text = f'[[keys]]  # бухгалтерия\r\ntenant = "ann"\r\nsha256 = "{"ab" * 32}"\r\n'
    path = tmp_path / "c.toml"
    path.write_bytes(text.encode(encoding))
    assert load_config(path).keys[0].tenant == "ann"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_is_cut_inside_a_character_is_refused(tmp_path, encoding):
    with pytest.raises(InferQueueError, match="as UTF-8"):
        prompts(tmp_path / "w", ("今日の天気はどうですか。\n" * 9 + "今").encode(encoding)[:-1])
