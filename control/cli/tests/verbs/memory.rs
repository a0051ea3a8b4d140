//! MRs: word atomicity, mappings that change under an MR, re-registration and MW binds.

use crate::environment::{Mode, TestEnvironment};

test_c_cases! {
    regions {
        write_and_send_never_tear_polled_word
        read_never_tears_changing_word
        rereg_keeps_keys_and_validates_arguments
        binds_are_validated
    }
    mappings {
        munmap_revokes_only_its_pages
        fixed_mmap_revokes_replaced_pages
        mremap_revokes_moved_or_truncated_pages
        mprotect_restricts_access_until_reverted
        madvise_revokes_private_pages_only
        shmdt_revokes_segment
        free_and_realloc_revoke_mapped_block
        free_keeps_heap_pages_until_trimmed
        dlclose_revokes_library_data
        munmap_in_child_leaves_parent_mr_valid
        replaced_mapping_stays_clean_under_traffic
        hooks_work_when_ucx_patches_first
        hooks_work_when_ucx_patches_last
    }
}

test_both_modes! {
    fn hooks_work_with_address_sanitizer(env) {
        env.compile_with("cc -fsanitize=address", "mappings");
        for case in ["free_revokes_sanitizer_block", "munmap_revokes_only_its_pages"] {
            env.start(&format!("env LSAN_OPTIONS=detect_leaks=0 ./mappings {case}")).expect_success();
        }
    }
}

/// The memory hooks of libfabric, UCX and Open MPI write a jump over the start of these functions.
#[test]
fn patching_a_mapping_function_cannot_overwrite_the_next_one() {
    let env = TestEnvironment::new(Mode::Embedded);
    let command = "sh -c 'nm --dynamic --defined-only --format=posix --radix=d $LD_PRELOAD'";
    let symbols = env.start(command).expect_success();
    for name in ["mmap", "munmap", "mremap", "madvise", "brk", "shmdt"] {
        let line = (symbols.lines()).find(|line| line.split(' ').next() == Some(name));
        let size = line.and_then(|line| line.split_whitespace().nth(3)?.parse::<usize>().ok());
        assert!(size >= Some(32), "{name}: {line:?}");
    }
}
