"""An ordinary script for TensorFlow's MultiWorkerMirroredStrategy."""

import importlib.util

import tensorflow as tf

assert importlib.util.find_spec("torch") is None
strategy = tf.distribute.MultiWorkerMirroredStrategy()
workers, index = strategy.num_replicas_in_sync, strategy.cluster_resolver.task_id
rows = tf.range(1.0, 9.0)
with strategy.scope():
    slope = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


@tf.function
def step():
    def on_replica():
        own = rows[index::workers]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((slope * own - 3 * own) ** 2) / 8
        gradient = tf.distribute.get_replica_context().all_reduce("SUM", tape.gradient(loss, slope))
        slope.assign_sub(0.01 * gradient)

    strategy.run(on_replica)


for _ in range(5):
    step()
print(f"workers {workers} slope {slope.numpy():.4f}")
