max_steps: 100
n_agents: 4
package_width: 0.6
package_length: 0.6
package_mass: 50.0
