"""Run the benchmarks. docs/performance.md and docs/papers.md show some of their tables."""

import argparse
from pathlib import Path

import bench_audit
import bench_classifier
import bench_clustering
import bench_compressed_estimator
import bench_compression
import bench_drift
import bench_dtm
import bench_gross_errors
import bench_model_selection
import bench_outliers
import bench_outliers_large
import bench_scaling
import bench_signature
import bench_sweep
import bench_topology

DEFAULT_BENCHMARKS = [
    bench_clustering.bench_clustering_quality,
    bench_clustering.bench_clustering_real_data,
    bench_clustering.bench_clustering_unimodal,
    bench_clustering.bench_clustering_speed,
    bench_audit.bench_audit_quality,
    bench_audit.bench_audit_speed,
    bench_audit.bench_audit_dirty_tables,
    bench_audit.bench_audit_high_cardinality,
    bench_outliers.bench_outlier_ranking,
    bench_outliers.bench_filter_quality,
    bench_gross_errors.bench_gross_errors,
    bench_outliers_large.bench_high_dimensional_noise,
    bench_outliers_large.bench_topic_outliers,
    bench_outliers_large.bench_approximate_search,
    bench_outliers.bench_scorer_scaling,
    bench_outliers.bench_scorer_speed,
    bench_outliers.bench_scorer_threads,
    bench_outliers.bench_predict_latency,
    bench_model_selection.bench_mass_selection,
    bench_model_selection.bench_cluster_selection,
    bench_outliers.bench_noisy_blobs,
    bench_drift.bench_drift_power,
    bench_drift.bench_drift_speed,
    bench_drift.bench_autocorrelation,
    bench_drift.bench_energy_test_speed,
    bench_signature.bench_signature_level,
    bench_signature.bench_signature_robustness,
    bench_signature.bench_signature_small_samples,
    bench_signature.bench_signature_coverage,
    bench_signature.bench_signature_speed,
    bench_classifier.bench_label_errors,
    bench_classifier.bench_classifier_scaling,
    bench_compression.bench_compression_quality,
    bench_compression.bench_compression_vs_kmeans,
    bench_compression.bench_compression_small_k,
    bench_compression.bench_compression_range_cost,
    bench_compression.bench_compression_threads,
    bench_compression.bench_compression_vs_twinning,
    bench_compression.bench_compression_large_k,
    bench_compressed_estimator.bench_compressed_training,
    bench_compressed_estimator.bench_compressed_training_images,
    bench_compressed_estimator.bench_compressed_equal_time,
    bench_compressed_estimator.bench_compressed_estimator_sweep,
    bench_dtm.bench_dtm_vs_gudhi,
    bench_dtm.bench_dtm_small_k,
    bench_dtm.bench_dtm_vs_faiss,
    bench_dtm.bench_fit_transform_vs_faiss,
    bench_dtm.bench_dtm_subsampling,
    bench_dtm.bench_dtm_options,
    bench_dtm.bench_binary_metrics,
    bench_topology.bench_density_error,
    bench_sweep.bench_sweep,
    bench_scaling.bench_scaling,
    bench_scaling.bench_dask_cluster,
    bench_dtm.bench_startup_time,
    bench_topology.bench_betti_numbers,
    bench_signature.bench_signature_power,
    bench_compression.bench_compression_published,
]
# These validate tuning constants or take about an hour, and run only when selected with --only.
TUNING_BENCHMARKS = [
    bench_sweep.bench_sweep_large,
    bench_outliers.bench_false_positives,
    bench_drift.bench_energy_test_power,
    bench_signature.bench_signature_unequal_sizes,
    bench_dtm.bench_search_algorithms,
    bench_topology.bench_kpdtm_error,
    bench_topology.bench_rips_cost,
]

if __name__ == "__main__":
    benchmarks = {
        function.__name__: function for function in DEFAULT_BENCHMARKS + TUNING_BENCHMARKS
    }
    parser = argparse.ArgumentParser(prog="python examples/benchmarks", description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="directory of public datasets, for the results that need them",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=benchmarks,
        default=[function.__name__ for function in DEFAULT_BENCHMARKS],
    )
    arguments = parser.parse_args()
    for name in arguments.only:
        benchmarks[name](arguments.data)
