fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let files = protox::compile(["hooklatch/v1/envelope.proto"], ["../../proto"])?;
    // Without a derived `Debug`, a payload cannot slip into a log.
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .skip_debug([".hooklatch.v1.Envelope"])
        .compile_fds(files)?;
    Ok(())
}
