/* SPDX-License-Identifier: GPL-2.0 */
/* What the rig's files share. */
#ifndef RIG_H
#define RIG_H

#define MAX_LISTED 256

/* A list of these ends with a null name. */
struct command {
	const char *name;
	void (*run)(void);
};

/* The next word of the command. */
long long number(void);
/* Prints a system call's result, or its negated error. */
void reply(int result);

extern const struct command tile_commands[];
void tile_quit(void);

#endif
