//! The flags that inject faults into the program's own QPs.

use std::time::Duration;

use rnic_api::raw::QpFaults;

#[derive(clap::Args)]
#[command(next_help_heading = "Faults, for each QP of the program")]
pub struct FaultArgs {
    /// Start each send work request this long after it is posted
    #[arg(long, value_name = "TIME", value_parser = parse_delay)]
    fault_delay: Option<Duration>,
    /// Lose each transmission of a send work request with this probability
    #[arg(long, value_name = "P", value_parser = parse_probability)]
    fault_loss: Option<f64>,
    /// Fail the send work request that follows the first N
    #[arg(long, value_name = "N")]
    fault_error_after: Option<u64>,
    /// Close the connection once N send work requests have completed
    #[arg(long, value_name = "N")]
    fault_disconnect_after: Option<u64>,
    /// The seed that selects the lost transmissions
    #[arg(long, value_name = "N", default_value_t = 0)]
    fault_seed: u64,
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    let delay = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    ((delay <= QpFaults::MAX_DELAY).then_some(delay))
        .ok_or_else(|| format!("the limit is {:?}", QpFaults::MAX_DELAY))
}

fn parse_probability(text: &str) -> Result<f64, &'static str> {
    let probability = text.parse().ok().filter(|it| (0.0..=1.0).contains(it));
    probability.ok_or("expected a number from 0 to 1")
}

impl FaultArgs {
    /// Returns the environment variable for the program, if any fault is selected.
    pub fn to_variable(&self) -> Option<(&'static str, String)> {
        let faults = QpFaults {
            delay: self.fault_delay.unwrap_or_default(),
            loss: self.fault_loss.unwrap_or_default(),
            error_after: self.fault_error_after,
            disconnect_after: self.fault_disconnect_after,
            seed: self.fault_seed,
        };
        (faults.is_enabled()).then(|| rnic_attach::describe_faults(&faults))
    }
}
