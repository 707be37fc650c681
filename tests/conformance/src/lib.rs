//! One suite for every back end of hostgather: each route must give the bytes that a naive oracle
//! does, and touch no others. What a device lacks is run through the fall-back where there is one,
//! and is reported apart from what passed.
//!
//! A back end in Rust makes the cases its own tests:
//!
//! ```
//! fn devices() -> Vec<hostgather::Device> {
//!     // Register the back end here, once, and name one or two of its devices.
//!     Vec::new()
//! }
//!
//! hostgather_conformance::tests!(devices());
//! ```
//!
//! One in a shared library is checked by this package's command.

mod arguments;
mod bags;
mod bounds;
mod caches;
mod collections;
mod conversions;
mod devices;
mod floats;
mod large;
mod lifetimes;
#[doc(hidden)]
pub mod oracle;
mod pooling;
mod properties;
mod several;
mod shapes;
mod shares;
mod steps;
#[doc(hidden)]
pub mod support;
mod writes;

use std::io::{self, Write};

use hostgather::Device;

/// Gives the list of cases to another macro.
#[doc(hidden)]
#[macro_export]
macro_rules! with_cases {
    ($($callback:tt)+) => {
        $($callback)+! {
            arguments {
                ids_and_outputs_are_checked,
                options_must_agree_with_the_arrays,
            }
            bounds {
                every_id_type_under_every_rule_at_the_edges,
                a_narrow_negative_id_is_not_taken_for_a_high_row,
                of_many_bad_ids_the_first_is_named,
                very_wide_rows_of_zeros,
                a_bad_device_id_is_raised_once_by_whoever_asks_first,
                a_bad_device_id_stays_with_its_table_and_stream,
            }
            caches {
                any_budget_gives_the_same_rows,
                the_best_rows_are_cached_and_only_refresh_sees_a_write_behind_the_librarys_back,
                writes_from_anywhere_through_any_view_keep_every_cache_true,
                bad_scores_are_refused_and_the_host_has_no_cache,
            }
            collections {
                a_collection_pools_and_trains_as_its_tables_do_alone,
                a_collection_gathers_and_trains_without_pooling,
                the_cpu_may_take_any_share_of_a_collections_features,
                a_bad_id_names_its_feature_and_changes_no_table,
                collections_and_batches_that_make_no_sense_are_refused,
            }
            conversions {
                every_narrow_bit_pattern_converts,
                ties_go_to_even_and_overflow_goes_to_infinity,
                conversion_at_any_width_and_alignment,
                a_converted_row_wider_than_a_staging_chunk,
                quantised_rows_decode_within_the_stated_error_at_any_alignment,
                what_cannot_be_converted_or_quantised_is_refused,
            }
            large {
                rows_and_row_numbers_past_32_bits,
                outputs_past_4_gib,
                results_that_stream_and_go_round_the_ring,
                rows_wider_than_a_staging_chunk,
                more_host_ids_than_one_chunk_holds,
            }
            lifetimes {
                the_table_and_the_ids_may_be_dropped_during_a_gather,
                a_result_is_not_reused_while_it_is_held,
                ids_made_on_one_stream_may_be_used_on_another,
                readers_on_every_route_see_each_write_whole,
            }
            pooling {
                every_type_pools_at_any_width_and_alignment,
                every_option_pools_as_the_oracle_does,
                many_bags_and_long_bags,
                bags_may_be_empty_or_absent,
                pooling_reads_the_cache,
                a_bad_id_or_offset_is_an_error_and_reads_nothing_else,
                bags_that_make_no_sense_are_refused,
            }
            properties {
                every_route_agrees_with_the_oracle,
                every_write_agrees_with_the_oracle,
            }
            several {
                several_tables_give_what_each_gives_alone_under_any_plan,
                several_tables_are_converted_or_copied_together,
                an_id_that_several_tables_lack_is_raised_once,
            }
            shapes {
                every_width_at_awkward_alignments,
                every_pair_of_table_and_output_alignments_under_every_plan,
                strided_tables_and_outputs,
                every_dtype_comes_back_bit_for_bit,
                the_result_has_the_shape_of_the_ids_and_then_of_a_row,
                rows_follow_their_ids_by_default,
                empty_ids_and_empty_tables,
                many_ids_and_one_repeated_id,
            }
            shares {
                any_share_gathers_with_a_cache_or_without_and_names_the_first_bad_id,
                any_share_of_several_tables_converts_and_pools,
            }
            steps {
                every_algorithm_follows_its_formula,
                a_bags_gradient_reaches_its_rows_in_every_mode,
                every_device_rounds_16_bit_rows_as_the_cpu_does,
                tiny_updates_are_kept_on_average,
                a_step_with_a_bad_id_or_offset_changes_nothing,
                a_step_is_ordered_with_gathers_and_keeps_caches_true,
                gathers_see_a_step_whole,
                what_cannot_be_trained_is_refused,
            }
            writes {
                writes_follow_the_bounds_rule_and_the_last_id_wins,
                a_write_with_a_bad_id_changes_nothing,
                a_write_on_many_threads_keeps_the_last_of_repeated_ids_whole,
                a_write_waits_for_queued_gathers_and_shows_in_later_ones,
                rows_may_be_written_from_the_table_itself,
                writes_that_do_not_fit_are_refused,
                repeated_ids_are_all_added_in_every_type,
                repeats_are_summed_in_float32_before_a_narrow_row_is_rounded,
                a_devices_write_is_ordered_with_reads_everywhere_and_its_bad_id_is_raised_later,
            }
        }
    };
}

macro_rules! table {
    ($($module:ident { $($case:ident,)* })*) => {
        &[$($((concat!(stringify!($module), "::", stringify!($case)), $module::$case),)*)*]
    };
}

const CASES: &[(&str, fn())] = with_cases!(table);

/// The names of the cases. Later versions may have others.
pub fn cases() -> impl Iterator<Item = &'static str> {
    CASES.iter().map(|(name, _)| *name)
}

/// Runs one of the [`cases`] on the host and on one or two accelerators, and returns why parts of it
/// could not run on them.
///
/// # Panics
/// If the case fails.
pub fn check(case: &str, accelerators: &[Device]) -> Vec<String> {
    let (_, run) = CASES.iter().find(|(name, _)| *name == case).expect("no case has that name");
    devices::run_on(accelerators, *run)
}

#[doc(hidden)]
pub fn check_as_test(case: &str, accelerators: &[Device]) {
    let left_out = check(case, accelerators);
    if !left_out.is_empty() {
        // Past the harness, which would hide `eprintln`.
        let _ = writeln!(io::stderr(), "SKIPPED part of {case}: {}", left_out.join("; "));
    }
}

/// Defines a `#[test]` for each case. Each evaluates the argument for its list of accelerators.
#[macro_export]
macro_rules! tests {
    ($accelerators:expr) => {
        fn accelerators_under_test() -> Vec<::hostgather::Device> {
            $accelerators.into_iter().collect()
        }

        $crate::with_cases!($crate::define_tests);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! define_tests {
    ($($module:ident { $($case:ident,)* })*) => {$(
        mod $module {$(
            #[test]
            fn $case() {
                let case = concat!(stringify!($module), "::", stringify!($case));
                $crate::check_as_test(case, &super::accelerators_under_test());
            }
        )*}
    )*};
}
