//! Random workloads against the reference model. `ci/test` runs many more seeds.

use rnic_sim::model::run;

#[test] // RDMAP-16
fn first_100_seeds_match_model() {
    let summaries: Vec<_> = (0..100).map(run).collect();
    assert!(
        [false, true].iter().all(|&uses_rings| summaries
            .iter()
            .any(|it| it.uses_rings == uses_rings && it.failed_flows > 0))
            && summaries
                .iter()
                .all(|it| it.fault != "None" || it.failed_flows == 0)
    );
}

#[test]
fn same_seed_gives_same_summary() {
    assert!((0..10).all(|seed| run(seed) == run(seed)));
}
