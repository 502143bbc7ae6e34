"""A user's own corpus, from manifests and directories to data directories."""

import json
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from commands import cli, shell
from hypothesis import given, settings
from hypothesis import strategies as st
from kaldi_rules import assert_kaldi_order

from espnet_ext.common.errors import UserError
from espnet_ext.data.corpus.items import SET_NAMES, CorpusOptions, ImportReport, Item
from espnet_ext.data.corpus.ordering import add_speaker_prefixes
from espnet_ext.data.corpus.reading import read_corpus
from espnet_ext.data.corpus.splitting import split_corpus
from espnet_ext.data.directory import Entry, write_directory
from espnet_ext.data.table import read_table

EXPECTED = [("a", "a.wav", "hello she said"), ("b_c", "b c.wav", "café 2")]
JSON_LINES = "\n".join(json.dumps({"audio_filepath": f, "text": t, "duration": 1}) for _, f, t in EXPECTED)


def write_audio(directory, *names, transcript=None):
    """Two seconds of stereo noise in each file, which is WAV whatever its suffix."""
    for name in names:
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        samples = np.random.default_rng(list(name.encode())).uniform(-0.5, 0.5, (32000, 2))
        soundfile.write(path, samples, 16000, format="WAV")
        if transcript is not None:
            path.with_suffix(".txt").write_text(transcript)


@pytest.fixture
def corpus(tmp_path):
    write_audio(tmp_path / "corpus/clips", "a.wav", "b c.wav", "d.wav")
    return tmp_path / "corpus"


def read_entries(corpus, content, file_encoding="utf-8", **options):
    (corpus / "manifest").write_bytes(content.encode(file_encoding))
    return [item.entry for item in read_corpus(corpus / "manifest", CorpusOptions(**options), ImportReport())]


def prepare_data(source, datadir, *arguments):
    """The sorted stems of each set's audio files, and the summary."""
    result = cli("prepare-data", datadir, "--from", source, *arguments)
    assert result.status == 0, result.err
    for name in SET_NAMES:
        assert_kaldi_order(datadir / name)
    sources = {name: read_table(datadir / name / "wav.scp").values() for name in SET_NAMES}
    return {name: sorted(Path(source).stem for source in sources[name]) for name in SET_NAMES}, result.err


@pytest.mark.parametrize("file_encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        'path,text\nclips/a.wav,"""Hello,"" she said."\nclips/b c.wav,Café 2\n',
        "\ufeffMy corpus;;\r\n\r\n Text ;FILE NAME;\r\n"
        '"Hello,\r\nshe said";a.wav;\r\n;;\r\nCafe\u0301 2;clips\\b c.wav;',
        "sep=;\npath;text\na.wav;Hello, she said\npath;text\nb c.wav;Café 2",
        'client_id\tpath\tsentence\tage\nx\ta.wav\t"Hello, she said\t\ny\tb c.wav\t"Café 2"\n',
        'a|"Hello, she said|"Hello," she said\nb c|Café 2|\n',
        "Title;;\na;Hello, she said;Hello, she said\nb c;Café 2;Café 2\n",
        "a.wav\tHello, she said\nb c.wav\tCafé 2\n",
        "My corpus\r\ra.wav,Hello she said,\r,,\rb c.wav,Café 2,\r",
        JSON_LINES,
    ],
    ids=["csv", "spreadsheet", "joined", "common-voice", "ljspeech", "resaved", "no-header", "title-only", "jsonl"],
)
def test_every_form_gives_the_same_corpus(corpus, content, file_encoding):
    expected = [(key, str(corpus / "clips" / file), text) for key, file, text in EXPECTED]
    assert [entry[:3] for entry in read_entries(corpus, content, file_encoding)] == expected


def test_a_legacy_encoding_needs_its_option(corpus):
    with pytest.raises(UserError, match="--encoding"):
        read_entries(corpus, "path,text\na.wav,café", "cp1252")
    assert read_entries(corpus, "path,text\na.wav,café", "cp1252", encoding="cp1252")[0].text == "café"
    assert "--encoding zip" in cli("prepare-data", corpus / "data", "--from", corpus, "--encoding", "zip").refusal


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,text\na.wav,hello, she said", "manifest:2: 3 fields"),
        ('path,text\na.wav,"hello\nd.wav,bye', "manifest:2: the quotes"),
        ('path,text\na.wav,"come here\nd.wav,and sit"', "manifest:2: the quote that opens here closes on line 3"),
        ('text,id\n"come here,a\nand sit",d', "holds other rows"),
        ("path,text,transcript\na.wav,x,y", "--text-column"),
        ("foo,bar,baz\na.wav,x,y", "--audio-column"),
        ("foo,bar\na.wav,x", "If this is a header, give --audio-column"),
        ("a.wav|open the gate|0\nd.wav|close the door|1", "--text-column"),
        ("a.wav|anna|open the gate\nd.wav|bob|close the door", "--text-column"),
        ("a.wav|room 12|anna\nd.wav|42|bob", "--text-column"),
        ("a.wav,1.52\nd.wav,2.0", "--text-column"),
        ("a.wav,a.TextGrid\nd.wav,d.TextGrid", "holds file names.*--text-column"),
        ("path,text\nx.wav,x\nd.wav,x\nd.wav,y", "(?s):2: the audio 'x.wav'.*:4: the same audio"),
        ('{"path": "a.wav", "text": "x"}\n{"path": "d.wav"}', ":2: 'text' is missing"),
        ("path;text;start\na.wav;x;1,250", "must be seconds"),
        ("path,text,start,t2\na.wav,x,0,1.5", "'t2' may hold the times.*--end-column"),
        ("path,text,segStart,segEnd\na.wav,x,0,1.5", "'segStart' may hold the times.*--start-column"),
        ("path,text,start\na.wav,x,0\na.wav,y,1", ":2: it has no end"),
        ("path,text,start,end\na.wav,x,1,0.5", "must end after it starts"),
        ("path,text,start,end\na.wav,x,500,1500", "Times must be seconds"),
        ("path,text,start,end,duration\na.wav,x,0,16000,1", "longer than its duration"),
        ("path,text,channel\na.wav,x,agent", "--channel-column ''"),
        ("path,text,split\na.wav,x,holdout", "--resplit"),
        ("path,text\na.wav,\nd.wav,...", "all 2 transcripts are empty"),
        ("path,text\n", "no utterances"),
    ],
)
def test_ambiguous_or_bad_manifests_name_the_cause(corpus, content, cause):
    with pytest.raises(UserError, match=cause):
        read_entries(corpus, content)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("f,said,offset,duration\na.wav,One,0,0.5\na.wav,Two,1,0.5", {"audio": "f", "text": "said"}),
        ("path;start;stop;text\na.wav;0;0,5;One\na.wav;1;1,5;Two", {}),
        ("path,Begin Time (ms),end_ms,text\na.wav,0,500,One\na.wav,1000,1500,Two", {}),
        ("path,t1,t2,text\na.wav,0,.5,One\na.wav,1,1.5,Two", {"start": "t1", "end": "t2"}),
        ("0|0.5|One|a\n1|1.5|Two|a", {"start": "1", "end": "2", "text": "3", "audio": "4"}),
    ],
)
def test_time_columns_give_segments(corpus, content, columns):
    entries = read_entries(corpus, content, columns=columns, keep_text=True)
    assert [(entry.text, *entry.segment.split()[1:]) for entry in entries] == [
        ("One", "0.0", "0.5"),
        ("Two", "1.0", "1.5"),
    ]


@pytest.mark.parametrize("channels", [(0, 1), ("A", "b"), ("Left", "right"), ([0], [1])])
def test_a_channel_is_the_fifth_field_of_segments(corpus, channels):
    rows = [{"id": f"s{index}", "path": "a", "channel": name, "text": "x"} for index, name in enumerate(channels)]
    entries = read_entries(corpus, "\n".join(map(json.dumps, rows)))
    assert [entry.segment.split()[1:] for entry in entries] == [["0.0", "-1", "0"], ["0.0", "-1", "1"]]


def test_a_column_of_file_names_gives_their_content(corpus):
    (corpus / "a.txt").write_text("Open the\ngate.")
    assert [entry.text for entry in read_entries(corpus, "a.wav,a.txt")] == ["open the gate"]
    assert [entry.text for entry in read_entries(corpus, "a.wav,a.txt\nd.wav,two")] == ["open the gate", "two"]


def test_ljspeechs_third_column_spells_out_numbers(corpus):
    assert read_entries(corpus, "a|In 1455.|In fourteen fifty-five.")[0].text == "in fourteen fifty five"


def test_spellings_of_a_speaker_stay_in_one_set():
    speakers = [spelling for name in "abcd" for spelling in (name, name.upper(), f"{name}.")]
    sets = split_corpus([Item(Entry(name, name, "x", name)) for name in speakers], ImportReport())
    assert [len({entry.speaker[0].lower() for entry in entries}) for entries in sets.values()] == [2, 1, 1]


def test_turkish_casing_is_inferred_from_a_corpus_unless_a_language_is_given(corpus):
    content = "a.wav,IRMAK\nd.wav,kapı"
    assert read_entries(corpus, content)[0].text == "ırmak"
    assert read_entries(corpus, content, language="de")[0].text == "irmak"


def test_the_summary_names_all_that_is_not_used(corpus, tmp_path):
    extra_names = [f"extra{number}.wav" for number in range(25)]
    write_audio(corpus / "clips", "e.wav", *extra_names)
    (corpus / "m.csv").write_text("Title\npath,text,age\na.wav,one [noise],1\nb c.wav,two,2\nd.wav,,3\ne.wav,four,4")
    sets, summary = prepare_data(corpus / "m.csv", tmp_path / "data")
    assert "d" in sets["train"]
    assert read_table(tmp_path / "data/train/text")["d"] == ""
    for expected in (
        "4 rows; audio = path, text = text",
        "columns not used (1): age",
        "lines above the table, not used (1): 1",
        "Files not used (25)",
        "Tags removed from the text (1): [noise] x1",
        f"Empty transcripts, kept (1): d ({corpus}/m.csv:5)",
        "train: 2 utterances, unknown speakers, about 0.00 h (4 s)",
    ):
        assert expected in summary
    assert all(name in (tmp_path / "data/import.log").read_text() for name in extra_names)


def test_a_directory_is_read_through_links_and_each_file_is_used_or_named(tmp_path):
    corpus = tmp_path / "corpus"
    write_audio(corpus, "bob/b1.sph", "bob/b2.M4A", "carl/c1.wav", "carl/c1.mp3", transcript="hello")
    write_audio(tmp_path, "anna/a1.webm", transcript="")
    (corpus / "anna").symlink_to("../anna")
    (corpus / "bob/loop").symlink_to("..")
    for name in ("bob/lost.txt", "bob/b3.xyz", "bob/._b1.sph"):
        (corpus / name).write_text("x")
    (corpus / "bob/1.trans.txt").write_text("b9 no audio")
    sets, summary = prepare_data(corpus, tmp_path / "data")
    assert sorted(stem for stems in sets.values() for stem in stems) == ["a1", "b1", "b2", "c1"]
    assert all(name in summary for name in ("c1.mp3", "loop", "lost.txt", "b3.xyz", "._b1.sph", "b9"))
    (corpus / "carl/c1.lab").write_text("goodbye")
    assert "c1.lab and c1.txt differ" in cli("prepare-data", tmp_path / "data", "--from", corpus).refusal


OWN_SPLITS = {"train": ["u0", "u1", "u2"], "dev": ["u3"], "test": ["u4", "u5"]}
SUBSETS = ["train-clean-100", "train-clean-100", "train-other-500", "Dev-clean", "test-clean", "test-other"]


def write_manifest(path, indices, header="path\tsentence", row_format="u{index}.wav\tword"):
    rows = (row_format.format(index=index, subset=SUBSETS[index]) for index in indices)
    path.write_text("\n".join([header, *rows]))


def test_librispeech_keeps_its_splits_and_its_test_sets_are_scored_apart(tmp_path):
    for index, subset in enumerate(SUBSETS):
        write_audio(chapter := tmp_path / f"corpus/LibriSpeech/{subset}/{index}/7", f"u{index}.flac")
        (chapter / f"{index}-7.trans.txt").write_text(f"u{index} WORD")
    assert prepare_data(tmp_path / "corpus", tmp_path / "data")[0] == OWN_SPLITS
    assert read_table(tmp_path / "data/test/utt2spk") == {"u4": "4", "u5": "5"}
    assert read_table(tmp_path / "data/test/utt2source") == {"u4": "test-clean", "u5": "test-other"}
    assert prepare_data(tmp_path / "data", tmp_path / "copy")[0] == OWN_SPLITS
    assert len(prepare_data(tmp_path / "corpus", tmp_path / "other", "--resplit")[0]["test"]) == 1
    write_manifest(tmp_path / "corpus/all.tsv", range(6), row_format="LibriSpeech/{subset}/{index}/7/u{index}\tword")
    assert prepare_data(tmp_path / "corpus/all.tsv", tmp_path / "from_paths")[0] == OWN_SPLITS
    for subset in set(SUBSETS[:3]):
        shutil.rmtree(tmp_path / "corpus/LibriSpeech" / subset)
    assert "--resplit" in cli("prepare-data", tmp_path / "none", "--from", tmp_path / "corpus").refusal


@pytest.mark.parametrize("layout", ["manifests", "validated", "lists", "column"])
def test_splits_in_files_or_a_column_are_kept(tmp_path, layout):
    write_audio(source := tmp_path / "corpus", *(f"clips/u{index}.wav" for index in range(6)))
    write_manifest(source / "validated.tsv", range(6))
    if layout == "lists":
        (source / "validation_list.txt").write_text("u3\r\n")
        (source / "testing_list.txt").write_text("clips/u4.wav\n\nu5.wav")
    elif layout == "column":
        write_manifest(source / "validated.tsv", range(6), "path\ttext\tpart", "u{index}.wav\tword\t{subset}")
    else:
        for name, indices in (("train", range(3)), ("dev", [3]), ("test", [4, 5])):
            write_manifest(source / f"{name}.tsv", indices)
    source = source / "validated.tsv" if layout == "validated" else source
    assert prepare_data(source, tmp_path / "data")[0] == OWN_SPLITS
    assert len(prepare_data(source, tmp_path / "other", "--resplit")[0]["test"]) == 1


@pytest.mark.parametrize(
    "rows",
    ["a.wav,0,2,x,train\na.wav,0.01,2,x,test", "a.wav,,,x,train\na.wav,1,2,x,dev", "a.wav,,,x,train\na.mp3,,,x,test"],
)
def test_own_splits_that_share_audio_are_refused(corpus, rows):
    write_audio(corpus / "clips", "a.mp3")
    (corpus / "m.csv").write_text(f"path,start,end,text,split\n{rows}")
    refusal = cli("prepare-data", corpus / "data", "--from", corpus / "m.csv").refusal
    assert "m.csv:3: the" in refusal
    assert "overlaps the training utterance" in refusal


def test_encodings_copies_and_pipes_of_a_recording_stay_in_one_set(tmp_path):
    entries = []
    for index in range(8):
        write_audio(tmp_path, f"wav/{index}.wav", f"wav/{index}.mp3", f"flac/{index}.flac")
        shutil.copy(tmp_path / f"wav/{index}.wav", tmp_path / f"copy{index}.wav")
        files = (f"wav/{index}.wav", f"wav/{index}.mp3", f"flac/{index}.flac", f"copy{index}.wav")
        sources = [*(str(tmp_path / file) for file in files), f"sox {tmp_path / files[0]} -t wav - speed 0.9 |"]
        entries += [Entry(f"{index}-{number}", source, f"text {index}", "") for number, source in enumerate(sources)]
    sets = split_corpus([Item(entry) for entry in entries], ImportReport())
    assert [len({entry.text for entry in entries}) for entries in sets.values()] == [6, 1, 1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 9), st.sampled_from(["", "-1", "0", "1"])), max_size=20))
def test_overlapping_segments_stay_in_one_set(spans):
    spans += [(start, 1, "") for start in range(200, 230)]
    entries = [
        Entry(str(index), "a.wav", "x", f"s{index % 7}", segment=f"a {start} {start + length} {channel}")
        for index, (start, length, channel) in enumerate(spans)
    ]
    sets = split_corpus([Item(entry) for entry in entries], ImportReport())
    set_names = {int(entry.id): name for name in sets for entry in sets[name]}
    assert len(set_names) == len(spans)
    for (index, first), (other_index, second) in combinations(enumerate(spans), 2):
        if first[0] < sum(second[:2]) and second[0] < sum(first[:2]) and {first[2], second[2]} != {"0", "1"}:
            assert set_names[index] == set_names[other_index]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(5, 10), min_size=3, max_size=30))
def test_splits_keep_speakers_apart_and_lose_nobody(sizes):
    entries = [Entry(f"{s}-{n}", f"{s}-{n}", "x", f"s{s}") for s, size in enumerate([10, *sizes]) for n in range(size)]
    sets = split_corpus([Item(entry) for entry in entries], ImportReport())
    assert sorted(entry for set_entries in sets.values() for entry in set_entries) == sorted(entries)
    assert all(sets.values())
    assert sum(len({entry.speaker for entry in set_entries}) for set_entries in sets.values()) == len(sizes) + 1


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.text("a1-+_é", min_size=1, max_size=3), min_size=1, max_size=20))
def test_speaker_prefixes_give_kaldis_order(tmp_path_factory, speakers):
    entries = [Entry(f"u{index}", "a.wav", "x", speaker) for index, speaker in enumerate(speakers)]
    write_directory(directory := tmp_path_factory.mktemp("order"), add_speaker_prefixes(entries))
    assert_kaldi_order(directory)


def test_ids_get_a_speaker_prefix_only_in_a_new_directory_that_needs_one(corpus, tmp_path):
    write_audio(corpus / "clips", "e.wav")
    rows = ["path,text,speaker,split", "a,x,zoe,train", "d,x,anna,train", "e,x,bob,dev", "b c,x,carl,test"]
    (corpus / "m.csv").write_text("\n".join(rows))
    prepare_data(corpus / "m.csv", tmp_path / "data")
    assert read_table(tmp_path / "data/train/utt2spk") == {"anna-d": "anna", "zoe-a": "zoe"}
    assert read_table(tmp_path / "data/dev/utt2spk") == {"e": "bob"}
    write_directory(tmp_path / "old/train", [Entry("a", "a.wav", "x", "zoe"), Entry("d", "d.wav", "x", "anna")])
    assert cli("prepare-data", tmp_path / "old", "--from", corpus / "m.csv").status == 0
    assert list(read_table(tmp_path / "old/train/text")) == ["a", "d"]


def test_a_directory_becomes_a_recipe_and_its_data_a_corpus_again(corpus):
    (corpus / "clips/a.txt").write_text("One,\ntwo")
    (corpus / "clips/b c.lab").write_text("$(three) <b>")
    assert "d.wav: it has no transcript" in cli("new-recipe", corpus / "recipe", "--from", corpus / "clips").refusal
    assert not (corpus / "recipe").exists()
    (corpus / "clips/d.TXT").write_text("four")
    assert "Too few speakers" in cli("prepare-data", corpus / "data", "--from", corpus / "clips").err
    items = [
        item for name in SET_NAMES for item in read_corpus(corpus / "data" / name, CorpusOptions(), ImportReport())
    ]
    assert sorted(item.entry.text for item in items) == ["$ three", "four", "one two"]
    assert cli("validate", corpus / "data/train").status == 0
    assert "not empty" in cli("new-recipe", corpus / "data", "--from", corpus / "clips").refusal


@pytest.mark.parametrize(("language", "expected"), [("tr-TR", ("tr", "ılık")), ("no", ("no", "ilik"))])
def test_a_new_recipe_remembers_the_language_and_the_options(corpus, tmp_path, language, expected):
    (corpus / "m.csv").write_bytes("path,text,channel\na,ILIK,é\nd,ILIK,é\nb c,ILIK,é".encode("cp1252"))
    options = ["--language", language, "--encoding", "cp1252", "--channel-column", ""]
    assert cli("new-recipe", recipe := tmp_path / "recipe", "--from", corpus / "m.csv", *options).status == 0
    assert shell("local/data.sh", cwd=recipe).status == 0
    config = yaml.safe_load((recipe / "conf/default.yaml").read_text())
    assert (config["scoring"]["language"], *read_table(recipe / "data/train/text").values()) == expected
