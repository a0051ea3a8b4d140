//! Echoes Sends. Run `echo serve ADDR:PORT` and `echo ask ADDR:PORT TEXT`, each under `rnic exec`.

use rnic_api::{ErrorKind, Opcode, Options, Rnic};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => Ok(run_server(address.parse()?)?),
        ["ask", address, text] => Ok(run_client(address.parse()?, text)?),
        _ => Err("usage: echo serve ADDR:PORT | echo ask ADDR:PORT TEXT".into()),
    }
}

/// Serves one client.
fn run_server(address: std::net::SocketAddr) -> rnic_api::Result<()> {
    let rnic = Rnic::open()?;
    let listener = rnic.listen(address)?;
    println!("listening on {}", listener.address());
    let mut client = listener.next()?.accept(&Options::default())?;
    for buffer in rnic.buffers(8, 4096)? {
        client.receive(buffer)?;
    }
    loop {
        match client.wait() {
            Ok(done) if done.opcode == Opcode::Receive => client.send(done.buffer)?,
            Ok(done) => client.receive(done.buffer)?,
            Err(failed) if failed.error.kind == ErrorKind::Closed => return Ok(()),
            Err(failed) => return Err(failed.into()),
        }
    }
}

fn run_client(address: std::net::SocketAddr, text: &str) -> rnic_api::Result<()> {
    let rnic = Rnic::open()?;
    let mut server = rnic.connect(address, &Options::default())?;
    server.send(rnic.buffer_from(text.as_bytes())?)?;
    // The send completion returns the buffer, which is reused for the reply.
    let buffer = server.wait()?.buffer;
    server.receive(buffer)?;
    println!("echo: {}", server.wait()?.buffer.escape_ascii());
    Ok(())
}
