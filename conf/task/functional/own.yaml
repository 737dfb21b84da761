# Dotted path of a subclass of FunctionalEnv, such as my_module.MyEnv. Pass arguments to it with
# +task.KEY=VALUE.
factory: null
# Name of the task in results. With null it is the name of the class.
name: null
