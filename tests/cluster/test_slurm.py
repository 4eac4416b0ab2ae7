import pytest

from abreast.cluster.slurm import hosts, task_counts
from abreast.errors import ConfigError


@pytest.mark.parametrize(
    ("host_list", "names"),
    [
        ("node1", "node1"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[099-101]", "n099 n100 n101"),
        ("gpu[001-002,010],cpu7", "gpu001 gpu002 gpu010 cpu7"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("b[3,1],a2", "b3 b1 a2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        (" a1, b[1, 3] ", "a1 b1 b3"),
    ],
)
def test_host_lists_expand_in_order_with_their_padding(host_list, names):
    assert list(hosts(host_list)) == names.split()


@pytest.mark.parametrize("text", ["n[3-1]", "n[1-2", "n1]", "n[]", "n[a]", "n[[1]]", "", "a,n[2-]"])
def test_a_malformed_host_list_is_refused_before_any_name_is_read(text):
    with pytest.raises(ConfigError, match="is not a"):
        hosts(text)


def test_the_first_host_of_a_vast_list_comes_without_the_rest():
    assert next(hosts("r[0-999999999999]n[0-999999999999]")) == "r0n0"


@pytest.mark.parametrize(
    ("text", "counts"), [("3", [3]), ("2(x3),1", [2, 2, 2, 1]), ("1, 4(x2) ", [1, 4, 4])]
)
def test_task_counts_are_run_length_coded(text, counts):
    assert task_counts(text) == counts


@pytest.mark.parametrize("text", ["", "2(3)", "2(x3", "2,,1", "-1"])
def test_malformed_task_counts_are_refused(text):
    with pytest.raises(ConfigError, match="task counts"):
        task_counts(text)
