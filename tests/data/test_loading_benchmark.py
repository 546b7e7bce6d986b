import pytest

from benchmarks import loading


@pytest.mark.parametrize("suffix", loading.FORMATS)
def test_the_benchmark_loads_every_row_that_it_writes(tmp_path, suffix):
    loading.write(path := tmp_path / f"rows.{suffix}", 30)
    assert loading.load(path)[0] == 30
