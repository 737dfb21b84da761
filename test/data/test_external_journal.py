import numpy as np
import pytest

from benchmarl.data.external import journal
from benchmarl.data.external.journal import JournalError, JournalWriter, Record, read_records


def make_record(number):
    arrays = {
        ("team", "observation"): np.full((2, 3), number, np.float32),
        ("team", "mask"): np.array([True, False]),
        ("count",): np.array(number),
    }
    return Record("step", f"épisode\n{number}", {"version": number}, arrays)


def write(path, records):
    writer = JournalWriter(path)
    ends = [writer.append(record) for record in records]
    writer.close()
    return ends


def list_versions(path, start=0):
    return [record.fields["version"] for record, _ in read_records(path, start)]


def test_records_are_read_back_once_they_are_committed(tmp_path):
    writer, record = JournalWriter(path := tmp_path / "journal.bin"), make_record(7)
    end = writer.append(record)
    assert list_versions(path) == []
    assert writer.commit() == end == path.stat().st_size
    [(found, found_end)] = read_records(path)
    assert (found[:3], found_end) == (record[:3], end)
    for key, array in record.arrays.items():
        np.testing.assert_array_equal(found.arrays[key], array, strict=True)
    writer.close()


@pytest.mark.parametrize("padding", [b"", bytes(300)])
def test_a_tail_that_is_torn_at_any_byte_is_ignored_and_then_replaced(tmp_path, padding):
    path = tmp_path / "journal.bin"
    first, second = write(path, map(make_record, (1, 2)))
    content = path.read_bytes()
    for size in range(first, second - 8):
        path.write_bytes(content[:size] + padding)
        assert list_versions(path) == [1]
    write(path, [make_record(3)])
    assert list_versions(path) == [1, 3]
    assert list_versions(path, first) == [3]


def test_an_observation_that_looks_like_a_record_does_not_make_a_torn_tail_damage(tmp_path):
    write(inner := tmp_path / "inner.bin", [make_record(1), make_record(2)])
    image = np.frombuffer(inner.read_bytes(), np.uint8)
    write(path := tmp_path / "journal.bin", [Record("step", "a", {}, {("image",): image})])
    path.write_bytes(path.read_bytes()[:-1])
    assert list_versions(path) == []


def test_damage_at_any_byte_of_an_earlier_record_is_an_error_and_nothing_is_cut_off(tmp_path):
    path = tmp_path / "journal.bin"
    first, second, _ = write(path, map(make_record, (1, 2, 3)))
    content = path.read_bytes()
    for index in range(first, second):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x10]) + content[index + 1 :])
        with pytest.raises(JournalError, match=f"damaged at byte {first}"):
            list_versions(path)
    with pytest.raises(JournalError, match="damaged"):
        JournalWriter(path)
    assert path.stat().st_size == len(content)


def test_a_journal_has_one_writer_and_holds_only_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_LOCK_TIMEOUT", 0.01)
    writer = JournalWriter(path := tmp_path / "journal.bin")
    with pytest.raises(JournalError, match="Another server"):
        JournalWriter(path)
    with pytest.raises(TypeError, match="only numbers"):
        writer.append(Record("step", "a", {}, {("x",): np.array([object()])}))
    writer.close()
    JournalWriter(path).close()


def test_a_file_of_another_format_is_refused(tmp_path):
    (path := tmp_path / "journal.bin").write_bytes(journal.FILE_HEADER.replace(b"1", b"2"))
    with pytest.raises(JournalError, match="newer format"):
        JournalWriter(path)
