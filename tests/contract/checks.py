TEXT = 'it\'s "quoted" back\\slash\nnew line é 日本 $HOME $$ $(id) ${local_rank} python3 `id` %s'
IN_SOURCE = 'it\'s "quoted" \\n é 日本 $HOME $$ $(id) ${local_rank} python3 `id`'


def block(**settings):
    """The distributed_training block. Only `group` pays for importing torch."""
    return {
        "enabled_for_node_names": ["group"],
        "env": {"FROM_CONFIG": TEXT.replace("${", "$${")},
        "tasks": {"kinds": {"launcher": "direct"}, "shell": {"launcher": "direct"}},
        **settings,
    }


def check(outputs, nprocs, text=TEXT):
    places = [(node, local, n) for node, n in enumerate(nprocs) for local in range(n)]
    seen = outputs["seen"]
    assert [(s["GROUP_RANK"], s["LOCAL_RANK"], s["LOCAL_WORLD_SIZE"]) for s in seen] == places
    for rank, own in enumerate(seen):
        assert (own["rank"], own["size"]) == (rank, len(places))
        assert (own["text"], own["in_source"], own["data"]) == (text, IN_SOURCE, "rows")
        assert (own["own_env"], own["config_env"]) == ("the task's own", TEXT)
        assert own["paths"] == seen[0]["paths"]
        assert own["TORCHELASTIC_RESTART_COUNT"] == 0
    assert outputs["rank"] == 0
    assert outputs["downstream"] == {
        "shards": [f"shard-{rank}.json" for rank in range(len(places))],
        "written_by": 0,
        "metric": 0,
        "copy": "rows",
        "rank_variable": None,
    }
    values = [{"k": [1, 'q"'], "x": 0.5}, ["a b", 2], "20", True, "resnet50", 1.5, "by default"]
    assert outputs["kinds"] == {
        "parts": ["a", "b"],
        "values": values,
        "absent": [None, None],
        "run_name_resolved": True,
    }
    assert outputs["echoed"] == f"0|{text}|--count=20|--given|yes|--none|"
