task: simple_speaker_listener
max_cycles: 100
