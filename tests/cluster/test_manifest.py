"""The Kubernetes manifest of docs/guides/clusters.md, as far as no cluster is needed."""

import re

import pytest

from abreast.cluster.detect import detect
from harness import ROOT


def test_a_pod_finds_its_place_and_has_cores_and_shared_memory():
    yaml = pytest.importorskip("yaml")
    (text,) = re.findall(
        r"(?ms)^```yaml\n(.*?)^```", (ROOT / "docs/guides/clusters.md").read_text()
    )
    service, job = yaml.safe_load_all(text)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]

    place = detect({entry["name"]: entry.get("value", "3") for entry in container["env"]})
    first = f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert (place.rank, place.size, place.address) == (3, job["spec"]["completions"], first)
    assert container["resources"]["requests"]["cpu"] > 1
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
