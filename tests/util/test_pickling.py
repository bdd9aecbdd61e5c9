import linecache
import pickle

from paceline.util import pickling


def test_a_function_keeps_its_file():
    def outer():
        return lambda: 1

    loaded = pickle.loads(pickling.dumps(outer))
    assert loaded is not outer and loaded.__code__.co_filename == loaded().__code__.co_filename == __file__


def test_a_notebooks_function_brings_the_text_of_its_cell(monkeypatch):
    text, scope = "def one():\n    return 1\n", {}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(text), None, text.splitlines(True), "<cell 1>"))
    exec(compile(text, "<cell 1>", "exec"), scope)
    pickled = pickling.dumps(scope["one"])
    del linecache.cache["<cell 1>"]
    assert pickle.loads(pickled)() == 1 and linecache.getline("<cell 1>", 2) == "    return 1\n"
