def varied(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]
