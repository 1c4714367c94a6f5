"""The strategies that `policy.tables` lists. Each one decides whether an action helps, and builds the next state."""
