// Renders a spiral in the Mandelbrot set's Seahorse Valley to mandelbrot.png.
//
// usage: mandelbrot [WIDTH HEIGHT]

#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OUTPUT "mandelbrot.png"

// A row must fit in one stored deflate block, which holds 65,535 bytes.
enum { MAX_SIDE = 16384, MAX_STEPS = 1500 };

// The middle of the picture and its width, in the complex plane.
static const double CENTRE_RE = -0.7453, CENTRE_IM = 0.1127, SPAN = 0.0068;

static const uint8_t PALETTE[][3] = {
    {4, 8, 36},     {12, 44, 112},  {36, 124, 200}, {160, 220, 240}, {255, 250, 230},
    {255, 196, 64}, {232, 108, 24}, {128, 28, 48},  {36, 8, 48},
};
enum { COLOURS = sizeof PALETTE / sizeof *PALETTE };

// How many steps the point takes to escape, with a fraction so that the colours
// show no bands; or -1 if it stays.
static double escape_time(double re, double im) {
    double x = 0, y = 0;
    for (int step = 0; step < MAX_STEPS; step++) {
        double xx = x * x, yy = y * y;
        if (xx + yy > 256) return step + 1 - log2(log2(xx + yy) / 2);
        y = 2 * x * y + im;
        x = xx - yy + re;
    }
    return -1;
}

// Adds the point's colour to `sum`. Points in the set are black.
static void add_colour(double sum[3], double re, double im) {
    double time = escape_time(re, im);
    if (time < 0) return;
    double place = 2.6 * log2(1 + time) + 4.55, blend = place - floor(place);
    const uint8_t *from = PALETTE[(int)place % COLOURS], *to = PALETTE[((int)place + 1) % COLOURS];
    for (int c = 0; c < 3; c++) sum[c] += from[c] + (to[c] - from[c]) * blend;
}

// Each pixel is the mean of 2x2 samples.
static void render_row(uint8_t *rgb, int row, int width, int height) {
    double pixel = SPAN / width;
    for (int column = 0; column < width; column++) {
        double sum[3] = {0};
        for (double dy = 0.25; dy < 1; dy += 0.5)
            for (double dx = 0.25; dx < 1; dx += 0.5)
                add_colour(sum, CENTRE_RE + (column + dx - width / 2.0) * pixel,
                           CENTRE_IM - (row + dy - height / 2.0) * pixel);
        for (int c = 0; c < 3; c++) *rgb++ = (uint8_t)(sum[c] / 4 + 0.5);
    }
}

// A PNG being written, with the running checksums of its chunk and its pixels.
struct png {
    FILE *file;
    uint32_t crc, adler_low, adler_high;
};

static void put(struct png *png, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        png->crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++) png->crc = png->crc >> 1 ^ (png->crc & 1) * 0xedb88320;
    }
    fwrite(data, 1, size, png->file);
}

static void put_u32(struct png *png, uint32_t n) {
    put(png, (uint8_t[]){n >> 24, n >> 16, n >> 8, n}, 4);
}

static void begin_chunk(struct png *png, const char *type, uint32_t size) {
    put_u32(png, size);
    png->crc = 0xffffffff;
    put(png, type, 4);
}

static void end_chunk(struct png *png) { put_u32(png, ~png->crc); }

static void put_stored_block(struct png *png, const uint8_t *data, uint16_t size, int last) {
    put(png, (uint8_t[]){last, size, size >> 8, ~size, ~size >> 8}, 5);
    put(png, data, size);
    for (int i = 0; i < size; i++) {
        png->adler_low = (png->adler_low + data[i]) % 65521;
        png->adler_high = (png->adler_high + png->adler_low) % 65521;
    }
}

static void render_png(FILE *file, int width, int height) {
    static uint8_t line[1 + 3 * MAX_SIDE];  // filter type 0, then the pixels
    int line_size = 1 + 3 * width;
    struct png png = {.file = file, .adler_low = 1};

    put(&png, "\x89PNG\r\n\x1a\n", 8);
    begin_chunk(&png, "IHDR", 13);
    put_u32(&png, width);
    put_u32(&png, height);
    put(&png, (uint8_t[]){8, 2, 0, 0, 0}, 5);  // 8-bit RGB, not interlaced
    end_chunk(&png);

    begin_chunk(&png, "IDAT", 2 + height * (5 + line_size) + 4);
    put(&png, "\x78\x01", 2);  // zlib header
    for (int row = 0; row < height; row++) {
        if (row > 0 && (row == height / 3 || row == 2 * height / 3))
            printf("%d of %d rows\n", row, height);
        render_row(line + 1, row, width, height);
        put_stored_block(&png, line, line_size, row == height - 1);
    }
    put_u32(&png, png.adler_high << 16 | png.adler_low);
    end_chunk(&png);

    begin_chunk(&png, "IEND", 0);
    end_chunk(&png);
}

static int parse_side(const char *name, const char *text) {
    char *end;
    long side = strtol(text, &end, 10);
    if (*end || side < 1 || side > MAX_SIDE) {
        fprintf(stderr, "error: %s must be a whole number from 1 to %d, not \"%s\"\n", name,
                MAX_SIDE, text);
        exit(2);
    }
    return side;
}

static int cannot_write(void) {
    fprintf(stderr, "error: cannot write " OUTPUT ": %s\n", strerror(errno));
    return 1;
}

int main(int argc, char **argv) {
    int width = 800, height = 500;
    if (argc == 3) {
        width = parse_side("WIDTH", argv[1]);
        height = parse_side("HEIGHT", argv[2]);
    } else if (argc > 1) {
        fputs("error: give both WIDTH and HEIGHT, or no arguments for 800 500\n", stderr);
        return 2;
    }

    FILE *file = fopen(OUTPUT, "wb");
    if (!file) return cannot_write();

    setvbuf(stdout, NULL, _IOLBF, 0);  // progress must show through a pipe too
    printf("rendering the Mandelbrot set at %dx%d\n", width, height);
    render_png(file, width, height);
    if (ferror(file) || fclose(file)) return cannot_write();
    puts("wrote " OUTPUT);
    return 0;
}
