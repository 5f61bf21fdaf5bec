"""`paceline cache` beside a real stream."""

from paceline.cli.main import main
from tests.data.streaming.support import batches, samples_of, streamed


def test_a_stream_is_kept_while_it_is_read_and_cleared_afterwards(small, cache, capsys):
    clear = ["cache", "clear", f"--dataset.cache_dir={cache}"]
    with streamed(cache, 10**8, repo_id="me/small") as dataset:
        reading = batches(samples_of(dataset), range(0, 64, 4), 4)
        next(reading)
        main(clear)
        assert "(in use): me/small" in capsys.readouterr().out
        assert len(list(reading)) == 15
    main(clear)
    assert capsys.readouterr().out.startswith("Cleared 1 entry")
    assert [path.name for path in cache.iterdir()] == ["stream.lock"]
