/* The interpreter of traces: it takes a job through its steps, or hands it to another thread. */
#pragma once

#include "jobs/jobs.h"

/* True if the job has ended. False if it was passed to an engine, a device or the network. */
bool job_advance(struct job *job, enum engine current);
/* Advances a job and finishes it. If manxflow_run waits for the job, it wakes that instead. */
void job_resume(struct job *job, enum engine current);
/* As job_resume, for a job that a device has given back. */
void job_resume_offloaded(struct job *job, bool has_output);
