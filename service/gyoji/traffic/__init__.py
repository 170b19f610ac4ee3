"""Traffic tasks, composed of a traffic model, agents, and observation and reward terms."""
