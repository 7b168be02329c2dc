from small_hub import hub, offline  # noqa: F401
