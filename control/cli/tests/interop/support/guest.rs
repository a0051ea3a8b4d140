//! Linux siw in a QEMU guest, which accepts commands over the kernel's TCP.

use super::process::Process;
use super::topology::Host;

pub const ADDRESS: &str = "192.0.2.2";
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci/siw-guest");

pub struct Guest<'a> {
    host: Host<'a>,
    _qemu: Process,
}

impl<'a> Guest<'a> {
    /// Boots on the interface `tap` of a host whose kernel can reach [`ADDRESS`] through it.
    /// The guest sees the host's files as they are at boot.
    pub fn boot(host: Host<'a>, flags: &str) -> Self {
        let qemu = host.spawn(&format!(
            "exec {SCRIPT} run --tap tap --addr {ADDRESS}/24 {flags} --timeout 600 -- \
             'busybox nc -ll -p 23 -e /bin/bash'"
        ));
        let _qemu = qemu.wait_for_output("guest ready");
        wait_for_listener(host, ADDRESS, 23);
        Self { host, _qemu }
    }

    /// Starts a command in the guest. Its output and exit status become the process's.
    pub fn spawn(&self, command: &str) -> Process {
        self.host.spawn(&format!(
            r#"exec 3<>/dev/tcp/{ADDRESS}/23; cat >&3 <<'END'
{{ {command}; }} </dev/null 2>&1; printf '\nstatus %s\n' $?; exit
END
while IFS= read -r line <&3; do [[ $line != 'status '* ]] || exit "${{line#* }}"; echo "$line"; done; exit 125"#
        ))
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.spawn(command).expect_success()
    }
}

/// Waits until a TCP connection from `host` is accepted. It sends no MPA Request, so an iWARP
/// application gets no event.
pub fn wait_for_listener(host: Host, address: &str, port: u16) {
    host.run(&format!(
        "until timeout 1 bash -c '</dev/tcp/{address}/{port}'; do sleep 0.1; done 2>/dev/null"
    ));
}
