# The YAML or JSON file that declares the groups, their agents and their spaces. The run keeps a
# copy of its content.
spaces: null
# Name of the task in results. With null it is own.
name: null
# Largest number of steps in an episode. The server refuses any further step.
max_steps: 10000
# Whether images and other arrays are flattened into vectors, so that an MLP can read them.
flatten: false
