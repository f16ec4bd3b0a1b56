"""A table's totals and notes are left out of a workload, and requests like them are kept."""

import pytest

from workloads.readers import read_workload

PROMPTS = "id,prompt,tenant,output_tokens\n1,Hi,ann,10\n2,A story,bob,1200\n3,Why?,ann,31\n"
COUNTS = "prompt_tokens,output_tokens\n5,10\n70,1200\n9,31\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "w"
        path.write_text(text)
        warnings = []
        return [row.output_tokens for row in read_workload(path, warnings.append)], warnings

    return read


@pytest.mark.parametrize(
    "text",
    [
        PROMPTS + "Total,,,1241\n",
        PROMPTS + ',TOTAL:,,"1,241"\n',
        PROMPTS + ",,Grand Total,1241\n",
        PROMPTS + ",,ann Total,41\n,,bob Total,1200\n",
        PROMPTS + "Summe,,,1241\nMittelwert,,,413.7\n",
        PROMPTS + "合計,,,1241\n",
        PROMPTS + ",Yhteensä,,1241\n",
        PROMPTS + ",,,1241\n",
        PROMPTS + "Mean,,,413.7\nMax,,,1200\n",
        PROMPTS + "(3 rows)\n",
        PROMPTS + "\nExported by the gateway\n",
        PROMPTS + ",,,\nExported by the gateway,,,\n",
        PROMPTS + "Average,per request,,413.7\n",
        PROMPTS + ",,Mean,413.7\n",
        PROMPTS.replace("3,Why", ",,Total for bob,1200\n3,Why"),
        COUNTS + "84,1241\n",
        COUNTS + "Total,1241\n",
        COUNTS.replace("9,31", "Subtotal,1210\n9,31"),
    ],
    ids=range(18),
)
def test_a_footer_is_left_out_and_named(read, text):
    lengths, (warning,) = read(text)
    assert lengths == [10, 1200, 31] and "left out" in warning and "line" in warning


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        (PROMPTS + "4,Total up this bill,ann,7\n", [10, 1200, 31, 7]),
        (PROMPTS + "4,What is the total?,ann,1241\n", [10, 1200, 31, 1241]),
        (PROMPTS + "Sum,Add 2 and 2,ann,7\n", [10, 1200, 31, 7]),
        (COUNTS + "84,1241\n1,1\n", [10, 1200, 31, 1241, 1]),
        ("tenant,output_tokens\nann,1\nbob,2\nmax,3\n", [1, 2, 3]),
        ("tenant,output_tokens\nTotal Energies,1\nsuma,2\nann,4\n", [1, 2, 4]),
        ("prompt,output_tokens\nSum 3 + 4,1\nTotal 5*6=?,2\n", [1, 2]),
        ("output_tokens\n16\n16\n32\n64\n128\n", [16, 16, 32, 64, 128]),
        ("prompt\nTotal recall\nGive the sum\n\nHi\n", [None] * 3),
        (f"```csv\n{COUNTS}```\n", [10, 1200, 31]),
        ('```json\n[\n {\n  "output_tokens": 5\n }\n]\n```\n', [5]),
        ('// Exported.\n[\n {\n  "output_tokens": 5\n }\n]\n', [5]),
    ],
    ids=range(12),
)
def test_a_request_that_resembles_a_footer_stays(read, text, lengths):
    assert read(text) == (lengths, [])


def test_a_role_that_is_not_known_is_named(read):
    _, (warning,) = read('{"messages": [{"role": "usr", "content": "Hi"}]}')
    assert "line 1: a role" in warning
