"""How a call becomes kernel launches: operators, plans, pipelines, targets and tuned tiles."""
