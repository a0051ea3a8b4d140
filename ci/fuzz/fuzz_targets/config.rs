//! The configuration parser: any text yields a configuration or a nonempty error, never a panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let prefixes = [
        "",
        "[port]\nkind = 'memif'\ndevice = 'a'\nrole = 'server'\naddress = '192.0.2.1/24'\n",
        "[tcp]\nsend_buffer = ",
    ];
    for prefix in prefixes {
        if let Err(error) = rnic_config::Config::parse(&format!("{prefix}{text}")) {
            assert!(!error.to_string().is_empty());
        }
    }
});
