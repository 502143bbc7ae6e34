"""Text normalization, and the encodings of text files."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espnet_ext.common.errors import UserError
from espnet_ext.data.normalize import normalize, parse_language
from espnet_ext.data.table import read_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“It’s 3.5%,” — O'Neil's well-known ‘joke’!", "it's 3.5% o'neil's well known joke"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("你好，世界。", "你好 世界"),
        ("می\u200cروم؟", "می\u200cروم"),
        ("Straße İÇİN ΟΔΟΣ", "straße için οδος"),
        ("It is -5, (–3), −2 or +4.", "it is -5 -3 −2 or +4"),
        ("Take .5 mg, -.5, ,5 or -$3; 1e-5", "take .5 mg -.5 ,5 or -$3 1e-5"),
        ("COVID-19 - 5 more...6 --7, 5-10,so,8", "covid 19 5 more 6 7 5-10 so 8"),
        ("温度是-5度，３．５％，٣٫٥٪", "温度是-5度 ３．５％ ٣٫٥٪"),
        ("El col·legi · l'EU:n note:this", "el col·legi l'eu:n note this"),
        ('צה״ל, צה"ל, "ג׳ ג׳ירפה"', "צה״ל צה״ל ג׳ ג׳ירפה"),
        ("Ինչո՞ւ։ བོད་སྐད། O‘zbek", "ինչու བོད་སྐད o'zbek"),
        ("\u200fשלום\u200e Don\u02bct ch\u00adeck ha\u02bc", "שלום don't check ha\u02bc"),
        ("Işık yandı, I said", "ışık yandı i said"),
        ("[noise] open[vocalized-noise]the <UNK> {breath} door [door slams].", "open the door"),
        ("!SIL ++COUGH++ (Laughter) open (the door) 你【噪音】好", "open the door 你 好"),
        ("[T]he dog walk[ed]; a < b > c, x<5 and y>3", "the dog walked a < b > c x<5 and y>3"),
    ],
)
def test_normalization_keeps_the_meaning(text, expected):
    assert normalize(text) == expected


@pytest.mark.parametrize(
    ("language", "expected"), [("tr", "ırmak izmir"), ("AZ_az", "ırmak izmir"), ("en-US", "irmak izmir")]
)
def test_the_language_gives_the_casing(language, expected):
    assert normalize("IRMAK I\u0307zmir", language) == expected


def test_a_language_that_is_no_code_is_refused():
    with pytest.raises(UserError, match="ISO 639"):
        parse_language("Türkçe")


@settings(derandomize=True)
@given(st.from_regex(r"[-+]?[0-9]{0,3}[.,]?[0-9]{1,3}%?", fullmatch=True), st.sampled_from(["{}", "({}).", "“{}”,"]))
def test_a_number_keeps_its_value(number, template):
    assert normalize(f"At {template.format(f' {number}')} Now") == f"at {number} now"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_table_with_a_byte_order_mark_reads_as_the_clean_one(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\ufeffa\tcafé 你好\r\n\r\nb\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == {"a": "café 你好", "b": ""}
