/**
 * Plays an episode's videos in step.
 *
 * Videos that play by themselves drift apart. So these stay paused, and a single clock seeks all of
 * them to each frame. `onFrame` is called once they all show it. A slow machine skips frames.
 */
class Player {
  /** `clips` are { video, frames }, and frame i of each starts at i / proxyRate seconds. */
  constructor(clips, frames, proxyRate, onFrame) {
    Object.assign(this, { clips, frames, proxyRate, onFrame });
    this.position = 0; // in frames, with a fraction while it plays
    this.rate = 0; // frames a second, or 0 while it is paused
    this.shown = null;
    this.isSeeking = this.isClosed = false;
  }

  get frame() {
    return Math.floor(this.position);
  }

  /** Shows the frame at `position`. Of the calls made during a seek, only the last counts. */
  async seek(position) {
    this.position = position < 0 ? 0 : position >= this.frames ? this.frames - 1 : position;
    if (this.isSeeking) return;
    this.isSeeking = true;
    while (this.shown !== this.frame && !this.isClosed) {
      const frame = this.frame;
      await Promise.all(this.clips.map(clip => this.seekClip(clip, frame)));
      if (this.isClosed) return;
      this.onFrame((this.shown = frame));
      // Wait for the paint, or on a slow machine the videos would always be a seek ahead of it.
      await new Promise(painted => requestAnimationFrame(() => setTimeout(painted)));
    }
    this.isSeeking = false;
  }

  async seekClip({ video, frames }, frame) {
    const event = name => new Promise(done => (video[`on${name}`] = video.onerror = done));
    if (!video.readyState && !video.error) await event("loadeddata");
    if (video.error || frame >= frames) return;
    video.currentTime = (frame + 0.5) / this.proxyRate; // its middle, which no rounding can miss
    await event("seeked");
  }

  /** Plays in a loop at `rate` frames a second, or pauses if that is 0. */
  play(rate) {
    cancelAnimationFrame(this.request);
    let before;
    const advance = now => {
      // A hidden tab gets no calls, and goes on from where it was.
      const seconds = Math.min((now - (before ?? now)) / 1000, 0.25);
      before = now;
      this.seek((this.position + seconds * rate) % this.frames);
      this.request = requestAnimationFrame(advance);
    };
    if ((this.rate = rate)) this.request = requestAnimationFrame(advance);
  }

  /** Stops for good, and frees the videos' memory and decoders. */
  close() {
    this.play(0);
    this.isClosed = true;
    for (const { video } of this.clips) {
      URL.revokeObjectURL(video.src);
      video.removeAttribute("src");
      video.load();
    }
  }
}
