"""Control each signal of a grid through PettingZoo's parallel interface."""

import gyoji

env = gyoji.make_parallel("grid", rows=2, cols=2, horizon_s=300)
observations, infos = env.reset(seed=1)
while env.agents:
    actions = {
        agent: env.action_space(agent).sample(infos[agent]["action_mask"]) for agent in env.agents
    }
    observations, rewards, terminations, truncations, infos = env.step(actions)
print(f"delay: {infos[env.possible_agents[0]]['metrics']['delay_s']:.1f} s")
env.close()
