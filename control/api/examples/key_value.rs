//! A hash table that clients search with RDMA Reads, without involving the server application. Run
//! `key_value serve ADDR:PORT KEY=VALUE...` and `key_value get ADDR:PORT KEY`, each under `rnic
//! exec`.

use std::error::Error;

use rnic_api::{Access, Options, Remote, Rnic};

const SLOT_COUNT: usize = 1024;
/// A slot holds `KEY=VALUE`, padded with zeroes.
const SLOT_LEN: usize = 128;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address, entries @ ..] => run_server(address, entries),
        ["get", address, key] => get(address, key),
        _ => Err(
            "usage: key_value serve ADDR:PORT KEY=VALUE... | key_value get ADDR:PORT KEY".into(),
        ),
    }
}

/// Returns the slot offsets for `key`, in linear probing order.
fn probe_offsets(key: &str) -> impl Iterator<Item = usize> {
    let hash = key
        .bytes()
        .fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % SLOT_COUNT);
    (hash..hash + SLOT_COUNT).map(|slot| slot % SLOT_COUNT * SLOT_LEN)
}

fn run_server(address: &str, entries: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut slots = vec![0; SLOT_COUNT * SLOT_LEN];
    for entry in entries {
        let (key, _) = entry
            .split_once('=')
            .filter(|_| entry.len() < SLOT_LEN)
            .ok_or("expected a short KEY=VALUE")?;
        let free = probe_offsets(key)
            .find(|&offset| slots[offset] == 0)
            .ok_or("the table is full")?;
        slots[free..][..entry.len()].copy_from_slice(entry.as_bytes());
    }
    let rnic = Rnic::open()?;
    let mut table = rnic.expose(slots.len(), Access::REMOTE_READ)?;
    table.write(0, &slots);

    let listener = rnic.listen(address.parse()?)?;
    println!("listening on {}", listener.address());
    loop {
        let mut client = listener
            .next()?
            .accept(&Options::with_private_data(&table.remote().to_bytes()))?;
        client.receive(rnic.buffer(0)?)?;
        // The client sends nothing, so the receive completes only when the connection closes.
        std::thread::spawn(move || client.wait().is_ok());
    }
}

fn get(address: &str, key: &str) -> Result<(), Box<dyn Error>> {
    let rnic = Rnic::open()?;
    let mut server = rnic.connect(address.parse()?, &Options::default())?;
    let table = Remote::from_bytes(server.peer().private_data[..].try_into()?);
    let mut slot = rnic.buffer(SLOT_LEN)?;
    for offset in probe_offsets(key) {
        server.read(slot, table.plus(offset as u64))?;
        slot = server.wait()?.buffer;
        match str::from_utf8(&slot)?
            .trim_end_matches('\0')
            .split_once('=')
        {
            Some((found, value)) if found == key => {
                println!("{}", value.escape_debug());
                return Ok(());
            }
            Some(_) => {}
            None => break,
        }
    }
    Err("no such key".into())
}
