distributed_training: {tasks: {train: {}}, launcher: direct, checkpoint_dir: saved}
