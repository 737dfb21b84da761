"""Record what a run does: metrics, evaluation results, status files, plots and videos.

`logger.Logger` receives the metrics and passes them to its backends: CSV files, TensorBoard, and
the *trackers* wandb and MLflow. `results.Results` decides what is logged after collection, after
an evaluation and at the end of a run. `health.HealthMonitor` says when a run is sick, and
`diagnostics.py` draws its values on a page.
"""
